# Prefect on PostgreSQL, Dask workers, and a batch on a schedule. See docs/unattended.md.
#
#   export POSTGRES_PASSWORD=$(openssl rand -hex 24)    # keep it: the database remembers the first one
#   export CRLFLOW_DATA=/srv/screens CRLFLOW_USER=$(id -u):$(id -g)
#   export CRLFLOW_KEY=crlflow:$(openssl rand -hex 24)  # the UI's password
#   (umask 077; cd "$CRLFLOW_DATA"; openssl req -x509 -newkey rsa:2048 -nodes -days 3650 -subj /CN=dask \
#       -keyout dask.pem -out dask.pem)                 # the Dask cluster's key
#   docker compose -f deploy/compose.yaml up --build
#
# Screens go in $CRLFLOW_DATA/incoming, which must exist, and results appear in $CRLFLOW_DATA/results.
# For settings such as [notify], write $CRLFLOW_DATA/lab.toml and export CRLFLOW_CONFIG=/data/lab.toml.
name: crlflow

x-crlflow: &crlflow
  build:
    context: ..
    dockerfile: deploy/Containerfile
  user: ${CRLFLOW_USER:-1000:1000}
  init: true
  restart: unless-stopped
  # Every service sees the inputs and the cache at the same paths.
  volumes:
    - ${CRLFLOW_DATA:?Name the folder that holds incoming/}:/data

# The host's users can reach a container's ports, published or not.
x-dask-key: &dask-key
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /data/dask.pem
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /data/dask.pem
  DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /data/dask.pem
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /data/dask.pem
  DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES: "[]"
  DASK_DISTRIBUTED__WORKER__HTTP__ROUTES: "[]"

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?Choose a password for the database}
    volumes:
      - history:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      retries: 24

  prefect:
    <<: *crlflow
    # Inside a container this is the project's own network. Only `ports` opens it to the host.
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      PREFECT_SERVER_DATABASE_DRIVER: postgresql+asyncpg
      PREFECT_SERVER_DATABASE_HOST: postgres
      PREFECT_SERVER_DATABASE_USER: prefect
      PREFECT_SERVER_DATABASE_NAME: prefect
      PREFECT_SERVER_DATABASE_PASSWORD: *password
      PREFECT_SERVER_API_AUTH_STRING: &key ${CRLFLOW_KEY:?Choose a name:password for Prefect}
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/ui
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
    volumes: []
    ports:
      - 127.0.0.1:4200:4200
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health', trust_env=False).raise_for_status()"]
      interval: 10s
      retries: 30

  scheduler:
    <<: *crlflow
    command: [dask, scheduler, --host, scheduler, --protocol, tls, --no-dashboard]
    environment: *dask-key

  worker:
    <<: *crlflow
    command: [dask, worker, "tls://scheduler:8786", --nthreads, "1", --memory-limit, "0", --no-dashboard]
    environment: *dask-key
    deploy:
      replicas: ${CRLFLOW_WORKERS:-2}
    depends_on: [scheduler]

  schedule:
    <<: *crlflow
    command:
      - crlflow
      - schedule
      - /data/incoming
      - --out=/data/results
      - --cache=/data/cache
      - --config=${CRLFLOW_CONFIG:-/dev/null}
      - --scheduler=tls://scheduler:8786
      - --cron=${CRLFLOW_CRON:-*/15 * * * *}
      - --timezone=${CRLFLOW_TIMEZONE:-UTC}
    environment:
      <<: *dask-key
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: *key
    stop_grace_period: 1m
    depends_on:
      prefect: {condition: service_healthy}
      worker: {condition: service_started}

volumes:
  history:
