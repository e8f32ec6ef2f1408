"""Find feature crosses that improve a click model's AUC, and package them as a spec."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from featurelab.errors import FeaturelabError

# Disable telemetry. Prefect, MLflow and onnxruntime read these variables when they are imported.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
}.items():
    os.environ.setdefault(_name, _value)

if TYPE_CHECKING:
    from featurelab.estimators.find import find_interactions
    from featurelab.estimators.mimic_learning import mimic
    from featurelab.explain.images import madex_image, superpixels
    from featurelab.explain.madex import madex
    from featurelab.explain.ranking import count_interactions
    from featurelab.explain.sequences import count_word_interactions, madex_dna, madex_text
    from featurelab.pipeline.finder import CrossFinder
    from featurelab.spec.cross_spec import CrossSpec

__all__ = [
    "CrossFinder",
    "CrossSpec",
    "FeaturelabError",
    "count_interactions",
    "count_word_interactions",
    "find_interactions",
    "madex",
    "madex_dna",
    "madex_image",
    "madex_text",
    "mimic",
    "superpixels",
]
_MODULES = {
    "CrossFinder": "pipeline.finder",
    "CrossSpec": "spec.cross_spec",
    "count_interactions": "explain.ranking",
    "count_word_interactions": "explain.sequences",
    "find_interactions": "estimators.find",
    "madex": "explain.madex",
    "madex_dna": "explain.sequences",
    "madex_image": "explain.images",
    "madex_text": "explain.sequences",
    "mimic": "estimators.mimic_learning",
    "superpixels": "explain.images",
}


def __getattr__(name: str) -> Any:
    """Import the public attribute `name` lazily, since importing torch takes seconds."""
    if name not in _MODULES:
        raise AttributeError(f"module 'featurelab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"featurelab.{_MODULES[name]}"), name)
