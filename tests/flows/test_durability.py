"""Test the validation that a worker's MLflow store persists after the flow run ends."""

import pytest
from featurelab_flows.durability import validate_store

from featurelab import FeaturelabError


def test_validate_store_rejects_relative_sqlite_path(monkeypatch):
    validate_store("process")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    with pytest.raises(FeaturelabError, match="relative path"):
        validate_store("process")
