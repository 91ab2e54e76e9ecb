"""Benchmarks that produce the metrics in the documentation. README.md lists their commands."""
