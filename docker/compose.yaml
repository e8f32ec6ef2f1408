# POSTGRES_PASSWORD=... docker compose -f docker/compose.yaml up --build
name: featurelab

x-featurelab: &featurelab
  build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
  restart: unless-stopped

x-password: &password ${POSTGRES_PASSWORD:?choose a password and export POSTGRES_PASSWORD}

x-healthcheck: &healthcheck {interval: 5s, timeout: 5s, retries: 5, start_period: 120s}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment: {POSTGRES_USER: featurelab, POSTGRES_PASSWORD: *password}
    configs: [{source: databases, target: /docker-entrypoint-initdb.d/databases.sql}]
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      <<: *healthcheck
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, featurelab]

  prefect:
    <<: *featurelab
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PGPASSWORD: *password
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://featurelab@postgres:5432/prefect
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /state/ui
    ports: [127.0.0.1:4200:4200]
    depends_on: {postgres: {condition: service_healthy}}
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health').raise_for_status()"]

  mlflow:
    <<: *featurelab
    command:
      - sh
      - -c
      - >-
        mlflow db upgrade postgresql+psycopg2://featurelab@postgres:5432/mlflow &&
        exec mlflow server --host 0.0.0.0 --port 5000 --workers 2
        --allowed-hosts mlflow:5000,127.0.0.1:5000,localhost:5000
        --backend-store-uri postgresql+psycopg2://featurelab@postgres:5432/mlflow
        --artifacts-destination /state/artifacts
    environment: {PGPASSWORD: *password, MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"}
    ports: [127.0.0.1:5000:5000]
    volumes: [artifacts:/state]
    depends_on: {postgres: {condition: service_healthy}}
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:5000/health').raise_for_status()"]

  deploy:
    <<: *featurelab
    restart: "no"
    command:
      - sh
      - -c
      - >-
        prefect work-pool create featurelab --type process --overwrite &&
        prefect work-pool create featurelab-refresh --type process --overwrite &&
        prefect --no-prompt deploy --all --prefect-file flows/prefect.yaml &&
        prefect --no-prompt deploy --name history --pool featurelab-refresh
        --prefect-file flows/prefect.yaml
    environment: {PREFECT_API_URL: "http://prefect:4200/api"}
    depends_on: {prefect: {condition: service_healthy}}

  worker: &worker
    <<: *featurelab
    command: prefect worker start --pool featurelab --limit 1
    environment:
      PREFECT_API_URL: http://prefect:4200/api
      MLFLOW_TRACKING_URI: http://mlflow:5000
    volumes: [runs:/state, "${FEATURELAB_DATA:-./data}:/state/data:ro"]
    depends_on:
      deploy: {condition: service_completed_successfully}
      mlflow: {condition: service_healthy}

  # A separate work pool, so that a refresh is not queued behind a feature search.
  refresh-worker:
    <<: *worker
    command: prefect worker start --pool featurelab-refresh --limit 1

configs:
  databases:
    content: |
      CREATE DATABASE prefect;
      CREATE DATABASE mlflow;

volumes: {postgres: {}, artifacts: {}, runs: {}}
