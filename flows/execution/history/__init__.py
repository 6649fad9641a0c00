"""The history of runs: the Prefect server that keeps it, and what is shown in its UI."""
