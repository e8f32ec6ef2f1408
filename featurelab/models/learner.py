"""The interface through which the pipeline tunes and fits a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from featurelab.models.inputs import Checkpoint, Model, Problem

Setting = Any  # hashable and JSON-like; `str(setting)` names a tuning trial


@dataclass(frozen=True)
class Learner(ABC):
    name: str
    is_random: ClassVar[bool] = True  # its fits depend on the seed

    @property
    def tuner_name(self) -> str:
        """The name of the learner whose tuned setting this learner uses."""
        return self.name

    def get_initial_setting(self, row_count: int) -> Setting:
        """Return the initial setting for tuning on `row_count` training rows."""
        return None

    def list_neighbours(self, setting: Setting, row_count: int) -> list[Setting]:
        """Return the settings adjacent to `setting` in the tuning search."""
        return []

    def scale_setting(self, setting: Setting, factor: float) -> Setting:
        """Return `setting` adjusted for a row count `factor` times the tuning row count."""
        return setting

    def get_explanation_setting(self, setting: Setting) -> Setting:
        """Return the setting for the model that MADEX explains, given the tuned `setting`."""
        return setting

    @abstractmethod
    def fit(
        self, problem: Problem, setting: Setting, seed: int, device: str
    ) -> tuple[Model, list[Checkpoint]]:
        """Return the model fitted to `problem` with `setting`, and its validation curve."""
