"""Time and memory benchmarks on georeferenced scenes."""
