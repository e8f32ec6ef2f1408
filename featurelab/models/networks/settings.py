"""The tunable hyperparameters shared by all networks."""

import math
from dataclasses import dataclass, replace
from typing import Self

L2_RANGE = (1e-7, 10)
L2_TIMES_ROWS = 2000  # initial L2 × row count, since more rows need a smaller penalty
# Above each row count, the last remaining preset is dropped: a lower rate then has enough steps.
PRESET_MAX_ROWS = (50_000, 250_000)
# ((learning_rate, init_std, plateau_steps), L2 factor), by increasing learning rate.
# A high rate finds strong interactions that a low rate misses, but it overfits sparse ids.
TRAINING_PRESETS = [((1e-3, 1e-4, 64), 1), ((3e-3, 1e-2, 64), 1), ((1e-2, 0.1, 192), 0.1)]


@dataclass(frozen=True)
class Hyperparameters:
    l2: float  # on the embeddings
    learning_rate: float = 1e-3  # for Adam
    init_std: float = 1e-4  # the standard deviation of the initial embeddings
    plateau_steps: int = 64  # steps without AUC improvement before the learning rate decays

    def __str__(self) -> str:
        # Stored in results.json and MLflow, so the labels must not change.
        return (
            f"l2={self.l2:g},rate={self.learning_rate:g},"
            f"start={self.init_std:g},patience={self.plateau_steps}"
        )

    @classmethod
    def from_row_count(cls, row_count: int) -> Self:
        return cls(min(0.1, 10.0 ** round(math.log10(L2_TIMES_ROWS / row_count))))

    def list_neighbours(self, row_count: int) -> list["Hyperparameters"]:
        """Return the settings adjacent to this one in the tuning search.

        These are the other presets that are allowed for `row_count` rows, and copies with `l2`
        multiplied and divided by 10. Settings outside `L2_RANGE` are excluded.
        """
        preset_count = len(TRAINING_PRESETS) - sum(
            row_count > max_rows for max_rows in PRESET_MAX_ROWS
        )
        preset_indices = [
            preset_index
            for preset_index in range(preset_count)
            if preset_index != self._preset_index
        ]
        candidate_settings = [
            *map(self._apply_preset, preset_indices),
            *map(self.scale_l2, (10, 0.1)),
        ]
        return [
            setting for setting in candidate_settings if L2_RANGE[0] <= setting.l2 <= L2_RANGE[1]
        ]

    def limit_preset(self) -> "Hyperparameters":
        """Return this setting, with the last of `TRAINING_PRESETS` replaced by the second to last.

        A fit with the last preset retains part of its random initialization, which is detected as
        spurious interactions.
        """
        return self._apply_preset(min(self._preset_index, len(TRAINING_PRESETS) - 2))

    @property
    def _preset_index(self) -> int:
        return [preset for preset, _ in TRAINING_PRESETS].index(
            (self.learning_rate, self.init_std, self.plateau_steps)
        )

    def _apply_preset(self, index: int) -> "Hyperparameters":
        preset, l2_factor = TRAINING_PRESETS[index]
        return Hyperparameters(self.l2, *preset).scale_l2(
            l2_factor / TRAINING_PRESETS[self._preset_index][1]
        )

    def scale_l2(self, factor: float) -> "Hyperparameters":
        return replace(self, l2=float(f"{self.l2 * factor:.3g}"))
