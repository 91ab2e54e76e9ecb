"""Throughput benchmarks of networks, commands and training."""
