"""The registry of learners and feature families, keyed by name.

To add a learner or a family, create its module and add an entry here.
"""

import importlib
import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _CatalogEntry:
    address: str  # module:class, imported on first use

    def load_class(self) -> Any:
        module_name, _, class_name = self.address.partition(":")
        return getattr(importlib.import_module(f"featurelab.{module_name}"), class_name)


@dataclass(frozen=True)
class LearnerEntry(_CatalogEntry):
    """The import path of a `models.learner.Learner` class, or of a network's body class."""

    is_network: bool = False
    runs_control: bool = False
    # It underfits single columns, unlike an additive model, so features are selected against it.
    is_reference: bool = False
    cost: int = 1  # the approximate relative fit time; long fits start first


@dataclass(frozen=True)
class FamilyEntry(_CatalogEntry):
    """The import path of a `FeatureFamily` class, and its relations to other families."""

    phase: str  # the families of one phase compete for each set of columns
    is_temporal: bool = False  # it reads a timed log's history, and is selected after the others
    is_increasing: bool = False  # a higher output indicates a higher label rate
    pools_lists: bool = False  # as the --encoding, it allows features of list columns
    control: str = "rate"  # the family that encodes its columns one by one, in the control arm
    fallback: str = "id"  # the family for keys that cannot be cross-fitted


LEARNERS = {
    "wide_deep": LearnerEntry("models.networks.wide_deep:WideDeep", is_network=True),
    "deepfm": LearnerEntry("models.networks.deepfm:DeepFM", is_network=True, runs_control=True),
    "dcn": LearnerEntry("models.networks.dcn:DCN", is_network=True),
    "xdeepfm": LearnerEntry("models.networks.xdeepfm:XDeepFM", is_network=True, cost=3),
    "autoint": LearnerEntry("models.networks.autoint:AutoInt", is_network=True, cost=3),
    "lightgbm": LearnerEntry(
        "models.trees:TreeLearner", runs_control=True, is_reference=True, cost=2
    ),
    "logistic": LearnerEntry("models.logistic:LogisticLearner", cost=0),
}
CUSTOM_LEARNER = LearnerEntry(
    "models.custom:CustomLearner", runs_control=True, is_reference=True, cost=3
)
CUSTOM_MODEL_PATTERN = re.compile(r"((?!\d)\w+\.)*(?!\d)\w+:(?!\d)\w+")  # package.module:factory
HISTORY = "history"  # the family whose tables are counted from a timed log; see spec/state
TIME_UNITS = {"d": 86_400, "h": 3600, "min": 60}
FAMILIES = {  # in the order of their phases
    "id": FamilyEntry("features.cross_id:CrossId", "keys"),
    "rate": FamilyEntry(
        "features.target_mean:TargetMean", "keys", is_increasing=True, pools_lists=True
    ),
    "list": FamilyEntry("features.list_pooling:ListPooling", "lists"),
    "count": FamilyEntry("features.frequency:Frequency", "counts", control="count"),
    HISTORY: FamilyEntry("features.window:Window", "history", is_temporal=True, pools_lists=True),
}
KEY_FAMILIES = [name for name, entry in FAMILIES.items() if entry.phase == "keys"]
TEMPORAL_FAMILIES = [name for name, entry in FAMILIES.items() if entry.is_temporal]
ENCODINGS = (*KEY_FAMILIES, *TEMPORAL_FAMILIES)
PAPER_ENCODING = "id"  # the only family in Tsang et al. (2020)
NETWORKS = [name for name, entry in LEARNERS.items() if entry.is_network]


def is_custom_model(model: str) -> bool:
    """Return whether `model` is the import path of a user-defined model factory."""
    return CUSTOM_MODEL_PATTERN.fullmatch(model) is not None


def get_learner_entry(model: str) -> LearnerEntry:
    return CUSTOM_LEARNER if is_custom_model(model) else LEARNERS[model]
