# From the repository's root: docker build -f docker/Dockerfile --target cpu -t featurelab .
FROM python:3.12-slim AS base
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home featurelab \
    && install -d -o featurelab /state
ENV PIP_NO_CACHE_DIR=1 FEATURELAB_HOME=/state \
    DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI="" ORT_DISABLE_TELEMETRY=1
WORKDIR /app
CMD ["featurelab", "--help"]

# The dependency layers copy only requirements.txt, so a source change does not rebuild them.
FROM base AS requirements
COPY pyproject.toml ./
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['postgres'], sep=chr(10))" \
    > requirements.txt

FROM base AS source
COPY pyproject.toml README.md LICENSE ./
COPY featurelab featurelab
COPY flows flows

# PyPI's torch bundles the CUDA libraries. The host provides the driver.
FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=requirements /app/requirements.txt ./
RUN pip install -r requirements.txt
COPY --from=source /app ./
RUN pip install --no-deps . && rm -r featurelab build
USER featurelab

FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu 'torch>=2.11'
COPY --from=requirements /app/requirements.txt ./
RUN pip install -r requirements.txt
COPY --from=source /app ./
RUN pip install --no-deps . && rm -r featurelab build
USER featurelab
