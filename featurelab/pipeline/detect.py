"""The stage that detects and ranks feature interactions."""

import math
from collections import Counter
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch

from featurelab.data.dataset import Dataset
from featurelab.evaluation.descriptions import RankedInteraction
from featurelab.explain.madex import madex
from featurelab.explain.ranking import (
    MAX_INTERACTIONS_PER_ROW,
    Interaction,
    count_interactions,
    drop_nested_sets,
)
from featurelab.io.storage import read_json, write_json
from featurelab.jobs.job import Job
from featurelab.models.custom import CustomModel
from featurelab.models.networks.network import Network
from featurelab.pipeline.arms import Arm
from featurelab.pipeline.context import Run
from featurelab.pipeline.fits import Fit, derive_seed
from featurelab.pipeline.frames import FrameDecoder
from featurelab.pipeline.tune import WIDE_TABLE_FIELD_COUNT
from featurelab.spec.codes import FIRST, MASKED
from featurelab.spec.ops import Buckets

SHARD_ROWS = 32
MAX_EXPLAINED_ROWS = 1000  # as in the paper
MIN_CONVERGED_COSINE = 0.8
# (max rows, max levels of a categorical column) for the detectors that need no source model.
# A lasso gets fewer, since it expands the products of the one-hot columns.
NETWORK_INPUT_LIMITS, LASSO_INPUT_LIMITS = (50_000, 16), (10_000, 3)


@dataclass(frozen=True)
class Rankings:
    directory: Path

    @property
    def by_detector(self) -> dict[str, list[RankedInteraction]]:
        return {
            detector: list(map(RankedInteraction.model_validate, ranking))
            for detector, ranking in read_json(self.directory / "by_detector.json").items()
        }

    @property
    def interactions(self) -> list[RankedInteraction]:
        """The interaction ranking from the detector that --detector selects."""
        return next(iter(self.by_detector.values()))

    @property
    def interactions_path(self) -> Path:
        """The path of the JSON file that contains `interactions`."""
        return self.directory / "interactions.json"


def detect_interactions(run: Run, dataset: Dataset, source: Fit | None) -> Rankings:
    settings = run.settings
    shards_by_detector: dict[str, list[Path]] = {settings.detector: []}
    if source:
        shards_by_detector = _explain_source_model(run, dataset, source)
    elif settings.detector != "screen":  # which is part of selection
        job = run.create_job(
            "detect",
            detect_interactions_from_data,
            Path,
            dataset=dataset,
            detector=settings.detector,
            max_order=settings.max_order,
            seed=settings.seed,
            device=run.device,
        )
        shards_by_detector[settings.detector] = run.execute_jobs("detect", [job])
    return _merge_rankings(run, dataset, shards_by_detector)


def create_empty_rankings(run: Run, dataset: Dataset) -> Rankings:
    """Return empty `Rankings` for `dataset`, so selection can start before detection ends."""
    return _merge_rankings(run, dataset, {"screen": []})


def _merge_rankings(run: Run, dataset: Dataset, shards: dict[str, list[Path]]) -> Rankings:
    return run.execute_job_without_pool(
        "detect", run.create_job("count", write_rankings, Rankings, dataset=dataset, shards=shards)
    )


def _explain_source_model(run: Run, dataset: Dataset, source: Fit) -> dict[str, list[Path]]:
    """Run MADEX on the fit `source`, and return the shard directories by detector name.

    The explained rows are validation rows of `dataset`. By default, the shard count doubles until
    the ranking converges.
    """
    settings = run.settings
    extra_detectors = (
        run.recipe.extra_detectors if len(dataset.feature_names) <= WIDE_TABLE_FIELD_COUNT else ()
    )
    sample_size = min(dataset.row_counts["valid"], dataset.sample_row_count)
    row_permutation = np.random.default_rng([settings.seed, 2]).permutation(sample_size)
    row_indices = row_permutation[: settings.instances or MAX_EXPLAINED_ROWS].tolist()
    shard_row_indices = [
        row_indices[shard_start : shard_start + SHARD_ROWS]
        for shard_start in range(0, len(row_indices), SHARD_ROWS)
    ]

    def create_shard_job(detector: str, index: int) -> Job[Path]:
        return run.create_job(
            f"{detector}-{index}",
            detect_shard_interactions,
            Path,
            dataset=dataset,
            source=source,
            row_indices=shard_row_indices[index],
            detector=detector,
            max_order=settings.max_order,
            seed=derive_seed(settings.seed, "detect", index),
            device=run.device,
            as_published=run.recipe.madex_as_published,
        )

    shard_count = (
        len(shard_row_indices) if run.recipe.madex_as_published or settings.instances else 2
    )
    while True:
        jobs_by_detector = {
            detector: [
                create_shard_job(detector, index)
                for index in range(min(shard_count, len(shard_row_indices)))
            ]
            for detector in (settings.detector, *extra_detectors)
        }
        run.execute_jobs(
            "detect", [job for detector_jobs in jobs_by_detector.values() for job in detector_jobs]
        )
        shard_directories = {
            detector: run.execute_jobs("detect", detector_jobs)
            for detector, detector_jobs in jobs_by_detector.items()
        }
        if shard_count >= len(shard_row_indices) or _has_converged(
            shard_directories[settings.detector], dataset.feature_names
        ):
            return shard_directories
        shard_count *= 2


def _has_converged(shards: list[Path], column_names: list[str]) -> bool:
    """Return whether the interaction counts of the two halves of `shards` have converged.

    The cosine similarity of the two count vectors must be at least `MIN_CONVERGED_COSINE`.
    """
    even_shard_counts, odd_shard_counts = (
        Counter(
            {
                interaction.fields: interaction.count
                for interaction in _rank_interactions(shard_subset, column_names)
            }
        )
        for shard_subset in (shards[::2], shards[1::2])
    )
    dot_product = sum(
        interaction_count * odd_shard_counts[fields]
        for fields, interaction_count in even_shard_counts.items()
    )
    return dot_product >= MIN_CONVERGED_COSINE * math.hypot(
        *even_shard_counts.values()
    ) * math.hypot(*odd_shard_counts.values())


def detect_shard_interactions(
    directory: Path,
    dataset: Dataset,
    source: Fit,
    row_indices: list[int],
    detector: str,
    max_order: int,
    seed: int,
    device: str,
    as_published: bool,
) -> None:
    model = source.load_model(device)
    arm = Arm(dataset, is_exact=isinstance(model, CustomModel))
    codes = arm.load_examples("valid", dataset.sample_row_count).codes[:][row_indices]
    # The paper masks a numeric feature with its mean. A network has an embedding for that bin,
    # whose noise would create spurious interactions between that feature and all others.
    use_mean = as_published or not isinstance(model, Network)
    baseline_codes = (
        FrameDecoder(dataset, []).compute_baseline_codes()
        if arm.is_exact
        else _compute_baseline_codes(dataset, use_mean)
    )
    # Tensors keep a network's masks and scores on its device.
    rankings = madex(
        model.predict_on_device if isinstance(model, Network) else model.predict_logits,
        torch.tensor(codes, device=model.bias.device) if isinstance(model, Network) else codes,
        baseline=baseline_codes,
        detector=detector,
        max_order=max_order,
        seed=seed,
        device=device,
    )
    top_rankings = (ranking[:MAX_INTERACTIONS_PER_ROW] for ranking in rankings)
    included_rankings = top_rankings if as_published else map(drop_nested_sets, top_rankings)
    write_json(
        directory / "rankings.json", [list(map(astuple, ranking)) for ranking in included_rankings]
    )


def _compute_baseline_codes(dataset: Dataset, use_mean: bool) -> list[int]:
    """Return the masking code of each model input of `dataset`.

    The code is MASKED, except that with `use_mean` a numeric feature gets the bin of its mean.
    """
    return [
        FIRST + int(np.searchsorted(field.edges, mean or 0))
        if use_mean and isinstance(field, Buckets)
        else MASKED
        for field, mean in zip(
            dataset.features[: dataset.model_input_count], dataset.means, strict=False
        )
    ]


def detect_interactions_from_data(
    directory: Path, dataset: Dataset, detector: str, max_order: int, seed: int, device: str
) -> None:
    """Fit `detector` on a training sample of `dataset`, and write the ranking to `directory`.

    No source model is used. Numeric columns are passed as bin codes. Row weights are ignored here,
    and applied in selection.
    """
    from featurelab.estimators.find import find_interactions

    max_rows, max_levels = LASSO_INPUT_LIMITS if "lasso" in detector else NETWORK_INPUT_LIMITS
    train_sample = dataset.load_sample("train")
    row_indices = np.random.default_rng(seed).permutation(len(train_sample))[:max_rows]
    codes, is_numeric = (
        train_sample.codes[row_indices, : len(dataset.feature_names)],
        np.array(dataset.is_numeric),
    )
    ranking = find_interactions(
        np.where(is_numeric & (codes < FIRST), np.nan, codes),
        train_sample.labels[row_indices],
        detector,
        max_order=max_order,
        categorical=np.flatnonzero(~is_numeric).tolist(),
        levels=max_levels,
        seed=seed,
        device=device,
    )
    write_json(directory / "ranking.json", list(map(astuple, ranking)))


def _rank_interactions(shards: list[Path], column_names: list[str]) -> list[RankedInteraction]:
    def resolve_field_names(ranking: list[tuple[list[int], float]]) -> list[Interaction]:
        return [
            Interaction(tuple(column_names[column_index] for column_index in fields), strength)
            for fields, strength in ranking
        ]

    if shards and (global_ranking := shards[0] / "ranking.json").exists():
        return [
            RankedInteraction(fields=interaction.fields, count=0, strength=interaction.strength)
            for interaction in resolve_field_names(read_json(global_ranking))
        ]
    rankings = (ranking for shard in shards for ranking in read_json(shard / "rankings.json"))
    interaction_counts = count_interactions(map(resolve_field_names, rankings))
    return list(map(RankedInteraction.model_validate, interaction_counts))


def write_rankings(directory: Path, dataset: Dataset, shards: dict[str, list[Path]]) -> None:
    """Write the global ranking of each detector in `shards` to `directory`.

    The first detector's ranking is also written as interactions.json.
    """
    rankings_by_detector = {
        detector: [
            interaction.to_dict()
            for interaction in _rank_interactions(shard_directories, dataset.feature_names)
        ]
        for detector, shard_directories in shards.items()
    }
    write_json(directory / "by_detector.json", rankings_by_detector)
    write_json(directory / "interactions.json", next(iter(rankings_by_detector.values())))
