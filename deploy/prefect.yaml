# A nightly batch on a Prefect server that your facility runs. See docs/unattended.md.
#
#   prefect work-pool create crlflow --type process
#   prefect deploy --prefect-file deploy/prefect.yaml --all
#   prefect worker start --pool crlflow
#
# The worker needs crlflow installed, and nothing else of this repository. Give it the server's key in
# PREFECT_API_AUTH_STRING: Prefect's own commands print PREFECT_API_URL in full.
name: crlflow

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $CRLFLOW_DATA }}"

deployments:
  - name: nightly
    entrypoint: crlflow.batch.deployment.batch
    parameters:
      # Relative to CRLFLOW_DATA, which is set where the worker runs.
      source: incoming
      out: results
      # Any flags of `crlflow run`, with underscores, such as `control: NT`. The UI shows these, so put
      # the sections [slurm] and [notify] in a file, and name that with `config: lab.toml` beside `out`.
      settings:
        cache: cache
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    work_pool:
      name: crlflow
      job_variables:
        env:
          DO_NOT_TRACK: "1"
          PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
