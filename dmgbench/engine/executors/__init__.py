"""The executors that run a job: threads, worker processes or a Dask cluster."""
