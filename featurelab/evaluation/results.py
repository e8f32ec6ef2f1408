"""The schema of results.json. Each field's alias is its JSON key, as documented in the manual."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field, computed_field

from featurelab.data.description import TableVersion
from featurelab.data.profile import RowProfile
from featurelab.evaluation.descriptions import FeatureDescription, SearchDescription
from featurelab.records import UNPREFIXED, InlinedRecord, Record

RESULTS_VERSION = 1


def format_gain(value: float, interval: Sequence[float]) -> str:
    return f"{value:+.4f} [{interval[0]:+.4f}, {interval[1]:+.4f}]"


class Gain(InlinedRecord):
    """An estimate with its 95% confidence interval. A field `x` is serialized as `x` and `x_ci`."""

    value: float
    ci: tuple[float, float]

    @classmethod
    def from_margin(cls, value: float, margin: float) -> Self:
        return cls(value=value, ci=(value - margin, value + margin))

    @property
    def low(self) -> float:
        return self.ci[0]

    @property
    def high(self) -> float:
        return self.ci[1]

    def __str__(self) -> str:
        return format_gain(self.value, self.ci)


class Metrics(InlinedRecord):
    metric: Annotated[float, Field(alias="auc")]
    loss: Annotated[float, Field(alias="log_loss")]
    calibration: float  # the predicted sum of the labels over the observed one
    group_metric: Annotated[float | None, Field(alias="group_auc")] = None


class Comparison(Record):
    """The paired differences between two arms."""

    gain: Gain
    loss_change: Annotated[Gain | None, Field(alias="log_loss_change")] = None
    group_gain: Gain | None = None


class CurvePoint(Record):
    step: int
    metric: Annotated[float, Field(alias="auc")]
    loss: Annotated[float, Field(alias="log_loss")]


class TrainingLog(Record):
    setting: str | None
    curve: list[CurvePoint]  # on the validation rows


class FitResult(Record):
    arm: str
    seed: int
    metrics: Annotated[Metrics, UNPREFIXED]
    training: Annotated[TrainingLog, UNPREFIXED]


class ModelResult(Comparison):
    """One model's test metrics, averaged over its seeds."""

    baseline: Metrics
    crossed: Metrics
    control: Metrics | None = None
    control_gain: Gain | None = None
    group_control_gain: Gain | None = None
    crosses_gain: Gain | None = None  # over the better of the baseline and the control
    fits: list[FitResult]


class MeanResult(Comparison):
    """The comparison averaged over `models`, as reported in the run summary."""

    models: list[str]
    refit_gain: Gain | None = None  # of the baseline over the base score
    stale_gain: Gain | None = None  # with history that is not refreshed
    refresh_gain: Gain | None = None  # of refreshed over stale history


class SliceGain(Record):
    value: str
    rows: int
    gain: Gain | None = None


class AblationStep(Record):
    feature_count: Annotated[int, Field(alias="features")]
    gain: Gain


class AblationResult(Record):
    model: str
    order: list[str]  # the features' names, in descending order of gain
    steps: list[AblationStep]


class IntervalDescription(Record):
    unit: str  # rows, days, groups, or days and groups
    seeds: int
    scarce_unit: Annotated[str | None, Field(alias="too_few")]
    covers_seeds: bool


class HistoryDescription(Record):
    update_every: str
    lag_seconds: int
    cutoff: str
    lineage: str


class EncodingDescription(Record):
    encoding: str
    placement: str
    validation_aucs: dict[str, float]  # by encoding


class Evaluation(Record):
    """The result of the `evaluate` stage."""

    format_version: int = RESULTS_VERSION
    mean: MeanResult
    has_base_score: Annotated[bool, Field(alias="on_base_score")]
    gain_by_day: list[SliceGain]
    gain_by: dict[str, list[SliceGain]]
    interval: IntervalDescription
    models: dict[str, ModelResult]
    features: list[FeatureDescription]
    history: HistoryDescription | None
    search: SearchDescription
    encoding: Annotated[EncodingDescription, Field(alias="form")]
    spec_digest: str
    ablation: Annotated[AblationResult | None, Field(alias="gain_by_features")]
    rows: dict[str, int]  # by split
    dates: dict[str, list[str]]  # each split's first and last day
    column_aucs: dict[str, float]
    columns: dict[str, str]  # the type of each

    @computed_field  # type: ignore[prop-decorator]
    @property
    def crosses(self) -> list[FeatureDescription]:
        """The features with at least two input columns."""
        return [feature for feature in self.features if len(feature.fields) > 1]


class ClusterComparison(Comparison):
    """A comparison whose confidence interval accounts for the variance between days or groups."""

    passes: bool  # the interval is above zero, or the sign test passes


class PromotionGains(Record):
    """The comparisons that the promotion rules evaluate.

    A field without the `test_` prefix is measured on the promotion rows.
    """

    over_none: Comparison
    test_over_none: Comparison | None = None
    test_mean_over_none: Comparison | None = None
    over_none_across_days: ClusterComparison | None = None
    over_none_across_groups: ClusterComparison | None = None
    worst_day_over_none: Comparison | None = None
    stale_over_none: Comparison | None = None
    over_champion: Comparison | None = None
    test_over_champion: Comparison | None = None
    over_champion_across_days: ClusterComparison | None = None
    over_champion_across_groups: ClusterComparison | None = None
    champion_over_none: Comparison | None = None


class Promotion(Record):
    is_promoted: Annotated[bool, Field(alias="promoted")]
    reason: str
    model: str
    anomalies: Annotated[list[str], Field(alias="jumps")]
    gains: Annotated[PromotionGains, UNPREFIXED]
    champion: str | None  # the URI of the version that the spec was compared with
    changes: list[dict[str, str]]  # the rows of a text table, by header
    address: str | None = None  # the URI of this run's version, after registration


class Results(Record):
    verdict: str
    evaluation: Annotated[Evaluation, UNPREFIXED]
    is_generated: Annotated[bool, Field(alias="generated")]
    data_fingerprint: str
    tables: list[TableVersion]
    settings: dict[str, Any]  # `Settings`, as JSON values
    profile: RowProfile
    seconds: dict[str, float]  # by stage
    promotion: Promotion
    mlflow_run_id: str | None = None
