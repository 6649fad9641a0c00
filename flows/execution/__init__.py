"""Running a job: in this process or on a Dask cluster, with or without Prefect."""
