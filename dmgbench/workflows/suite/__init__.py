"""Benchmark suites, and the comparison and verification of their results."""
