"""The history of runs: the Prefect server that keeps it, how a job is recorded, and what its UI shows."""
