"""MLflow integration: the client, run tracking and the champion alias."""
