"""Running a job's rows on Dask workers."""
