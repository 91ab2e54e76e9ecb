"""Measurement utilities and input generators shared by the benchmarks."""
