"""The benchmark report that compares models."""
