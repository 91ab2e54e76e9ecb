"""Accuracy benchmarks on labeled xBD tiles."""
