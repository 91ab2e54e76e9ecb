"""Model execution over many items: the inference pipeline, Dask clusters and resumable output directories."""
