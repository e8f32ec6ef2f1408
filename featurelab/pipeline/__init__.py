"""The pipeline's stages, their order, the run directory and publication to MLflow."""
