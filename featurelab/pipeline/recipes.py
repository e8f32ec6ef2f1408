"""The option sets that `--recipe` selects: "default", and "paper" (Tsang et al., 2020)."""

from dataclasses import dataclass

from featurelab.catalog import PAPER_ENCODING


@dataclass(frozen=True)
class Recipe:
    extra_detectors: tuple[str, ...]  # run in addition to --detector, if that uses MADEX
    # Explain every sampled row, mask numeric features with their means, and count nested sets.
    madex_as_published: bool
    selects_by_gain: bool  # if False, the most frequent interactions are selected
    encoding: str | None  # the only allowed feature family; None allows all
    placements: tuple[str, ...]  # the network inputs that may receive the crosses
    has_control: bool


RECIPES = {
    "default": Recipe(
        extra_detectors=("madex_differences",),
        madex_as_published=False,
        selects_by_gain=True,
        encoding=None,
        placements=("wide", "embedding"),
        has_control=True,
    ),
    "paper": Recipe(
        extra_detectors=(),
        madex_as_published=True,
        selects_by_gain=False,
        encoding=PAPER_ENCODING,
        placements=("embedding",),
        has_control=False,
    ),
}
