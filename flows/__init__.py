"""featurelab's Prefect flows and deployments."""

import featurelab  # noqa: F401  # disables Prefect's analytics before Prefect is imported
