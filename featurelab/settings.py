"""The settings of a run: the single source of the CLI flags, TOML keys and flow parameters."""

import csv
import datetime as dt
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from featurelab.catalog import (
    ENCODINGS,
    LEARNERS,
    NETWORKS,
    PAPER_ENCODING,
    TEMPORAL_FAMILIES,
    TIME_UNITS,
    is_custom_model,
)
from featurelab.errors import FeaturelabError
from featurelab.io.locations import Location, parse_location
from featurelab.io.zones import parse_time_zone
from featurelab.presets import NO_PRESET, PRESETS, Preset

if TYPE_CHECKING:
    Encoding = str
else:
    Encoding = Literal[("auto", *ENCODINGS)]
Detector = Literal[
    "madex_nid", "madex_gradient", "madex_differences", "nid", "differences", "sian",
    "all_pairs_lasso", "hierarchical_lasso", "reluctant_lasso", "screen",
]  # fmt: skip
MAX_ORDER = 6
MAX_PERIOD_SECONDS = 28 * TIME_UNITS["d"]
DEFAULT_TOP_K, LONG_LOG_TOP_K = 40, 100
# Settings that name a column which is not a feature.
ROLE_SETTINGS = ("label", "weight", "time", "label_time", "base_score", "group")
PATH_SETTINGS = ("data", "valid", "test", "out")


def get_home_directory() -> Path:
    return Path(os.environ.get("FEATURELAB_HOME") or "~/.featurelab").expanduser().absolute()


def split_commas(value: Any) -> Any:
    """Return `value` as a list: a string is split at commas, with CSV quoting."""
    if isinstance(value, str | int):
        return next(csv.reader([str(value)], skipinitialspace=True), [])
    return [value] if isinstance(value, dt.date) else value


def parse_period_seconds(text: str) -> int:
    """Return the length in seconds of the period in `text`, such as `1d`, `6h` or `5min`."""
    period_match = re.fullmatch(r"([1-9][0-9]{0,3}) ?(min|h|d)", text)
    period_seconds = int(period_match[1]) * TIME_UNITS[period_match[2]] if period_match else 0
    day_seconds = TIME_UNITS["d"]
    if not 0 < period_seconds <= MAX_PERIOD_SECONDS or (
        period_seconds % day_seconds and day_seconds % period_seconds
    ):
        raise FeaturelabError(
            f"--update-every {text!r} must be never, an integer number of days up to 28, or a "
            "duration that divides a day, such as 1d, 6h or 5min"
        )
    return period_seconds


def _validate_model_name(name: str) -> str:
    if not (name in LEARNERS or is_custom_model(name)):
        raise PydanticCustomError(
            "model", f"must be {', '.join(LEARNERS)}, or a factory such as mypackage.module:make"
        )
    return name


ModelName = Annotated[str, AfterValidator(_validate_model_name)]
CommaSeparated = BeforeValidator(split_commas)
NameList = Annotated[list[str], CommaSeparated]
LocationSetting = Annotated[Location, PlainValidator(parse_location), PlainSerializer(str)]


class _SettingGroup(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class RowSettings(_SettingGroup):
    """Rows"""

    preset: Literal["criteo", "avazu", "demo"] | None = Field(
        None, description="a predefined dataset schema"
    )
    data: LocationSetting | None = Field(
        None,
        description="a CSV, JSON Lines or Parquet file, a directory, or a Delta or Iceberg table",
    )
    valid: LocationSetting | None = Field(
        None, description="validation data; default: split from --data"
    )
    test: LocationSetting | None = Field(None, description="test data; default: split from --data")
    no_header: bool = Field(
        False, description="no header row; name the columns column_0, column_1, ..."
    )
    charset: str | None = Field(
        None, description="character set of text files, such as windows-1250"
    )
    sample: int | None = Field(None, ge=100, description="number of rows to sample at random")
    time: str | None = Field(None, description="timestamp column for a chronological split")
    split: Literal["auto", "random", "partitions"] = Field(
        "auto", description="without --time, auto holds out the latest rows of a table with dates"
    )
    last_days: int | None = Field(None, ge=1, description="use the newest N days of the data")
    skip_hours: int = Field(
        0, ge=0, description="exclude the newest N hours, whose labels are delayed"
    )
    skip_dates: Annotated[list[dt.date], CommaSeparated] = Field(
        [], description="dates to exclude, such as 2024-03-25"
    )
    time_format: str | None = Field(
        None, description="when ambiguous: a strftime format, or excel, days or seconds"
    )
    label_time: str | None = Field(
        None, description="column with the time at which each label became available"
    )
    time_zone: str = Field(
        "UTC", description="time zone of day boundaries, such as America/New_York or UTC-05:00"
    )
    allow_copies: bool = Field(False, description="treat exact duplicate rows as separate events")
    seed: int = Field(0, ge=0, description="random seed for the split, sampling and training")


class ColumnSettings(_SettingGroup):
    """Columns"""

    label: str | None = Field(None, description="the column to predict")
    positive: NameList = Field(
        [], description="positive label values, or a comparison such as '>=4'"
    )
    columns: NameList = Field([], description="the only columns to use as features")
    categorical: NameList = Field([], description="columns to read as categories")
    numeric: NameList = Field([], description="columns to read as numbers")
    lists: NameList = Field([], description="columns to read as lists, such as 39;43")
    drop: NameList = Field([], description="columns to ignore")
    weight: str | None = Field(None, description="column of row weights")
    base_score: str | None = Field(
        None, description="column with an existing model's logged score, used as the baseline"
    )
    group: str | None = Field(
        None, description="user or request id column; no group spans two splits"
    )
    auc_within: str | None = Field(
        None, description="also measure the AUC within this column's values, as with --group"
    )
    gain_by: NameList = Field([], description="columns to break the gain down by")
    allow_leaks: NameList = Field([], description="columns to use despite suspected label leakage")
    never_cross: NameList = Field([], description="columns that the spec may not read")


class SearchSettings(_SettingGroup):
    """Search"""

    recipe: Literal["default", "paper"] = Field(
        "default", description="'paper' is the published method"
    )
    source_model: ModelName | None = Field(
        None,
        description="the model that MADEX explains; default: a custom model, else autoint, "
        "or deepfm above 100 columns",
    )
    detector: Detector = Field("madex_nid", description="interaction detection method")
    instances: int | None = Field(
        None,
        ge=1,
        le=100_000,
        description="validation rows to explain; default: up to 1000, until the ranking converges",
    )
    top_k: int | None = Field(
        None,
        ge=1,
        le=200,
        description="maximum number of crosses; default: 40, or 100 on a long log",
    )
    max_order: int = Field(4, ge=2, le=MAX_ORDER, description="maximum number of fields in a cross")
    encoding: Encoding = Field("auto", description="encoding of the cross columns")
    update_every: str | None = Field(
        None, description="with --time, the history refresh period: 1d, 1h, 5min or never (1d)"
    )
    require: NameList = Field([], description="crosses to always include, such as 'a*b,c*d*e'")
    max_keys: int | None = Field(None, ge=1, description="maximum total number of keys in the spec")


class FitSettings(_SettingGroup):
    """Fits"""

    models: Annotated[list[ModelName], CommaSeparated] = Field(
        list(LEARNERS),
        min_length=1,
        description="models to retrain; a custom model is package.module:make",
    )
    promotion_model: ModelName | None = Field(
        None,
        description="the model whose metrics decide promotion; default: a custom model, "
        "else deepfm, else the first of --models",
    )
    seeds: int | None = Field(
        None,
        ge=1,
        le=100,
        description="fits per model and arm; default: up to 3, depending on the seed variance",
    )
    jobs: int | None = Field(
        None,
        ge=1,
        le=256,
        description="number of concurrent jobs; default: limited by cores and memory",
    )
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="cpu, cuda or cuda:N"
    )
    dask: str | None = Field(None, description="address of a Dask scheduler to run the jobs on")


class OutputSettings(_SettingGroup):
    """Output"""

    out: LocationSetting | None = Field(
        None, description="the run directory; reuse it to resume a run"
    )
    name: str | None = Field(
        None,
        pattern=r"^\w[\w .-]*$",
        max_length=100,
        description="the experiment and registry name",
    )
    mimic: bool = Field(False, description="add trees that mimic the source model to the report")
    jump_tolerance: float = Field(
        1,
        gt=0,
        allow_inf_nan=False,
        description="multiplier for the data anomaly thresholds that block promotion",
    )


SETTING_GROUPS = (RowSettings, ColumnSettings, SearchSettings, FitSettings, OutputSettings)


class Settings(OutputSettings, FitSettings, SearchSettings, ColumnSettings, RowSettings):
    @classmethod
    def build(cls, **values: Any) -> Self:
        """Return validated settings from the non-None `values` and the preset's defaults."""
        overrides = {key: value for key, value in values.items() if value is not None}
        defaults = PRESETS.get(str(overrides.get("preset")), NO_PRESET).defaults
        if overrides.get("base_score"):
            defaults = defaults | {"models": ["logistic"], "seeds": 1, "detector": "screen"}
        overrides |= {
            key: parse_location(overrides[key]) for key in PATH_SETTINGS if key in overrides
        }
        try:
            return cls(**(defaults | overrides))
        except ValidationError as error:
            first_error = error.errors()[0]
            if not first_error["loc"]:
                raise first_error["ctx"]["error"] from None
            if first_error["type"] == "extra_forbidden":
                first_error["msg"] = "unknown setting; see featurelab run --help"
            raise FeaturelabError(
                f"{first_error['loc'][0]} = {first_error['input']!r}: {first_error['msg']}"
            ) from None

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.preset is None and self.data is None:
            raise FeaturelabError(
                "--data is required; pass --data and --label, or a preset: demo, criteo or avazu"
            )
        if self.preset == "demo" and (self.data or self.valid or self.test):
            raise FeaturelabError(
                "the preset 'demo' generates its data; omit it to use --data, --valid or --test"
            )
        parse_time_zone(self.time_zone)
        if self.label is None:
            raise FeaturelabError("--label is required; set it to the column to predict")
        if self.time and self.split != "auto":
            raise FeaturelabError(
                f"--time {self.time!r} conflicts with --split {self.split}; omit one of them"
            )
        if self.label_time and not self.time:
            raise FeaturelabError(
                f"--label-time needs --time, the event time column; got --label-time "
                f"{self.label_time!r} without --time"
            )
        if len(set(self.models)) < len(self.models):
            raise FeaturelabError(
                f"--models must be unique, got {','.join(self.models)}; remove the duplicate"
            )
        if self.promotion_model not in (None, *self.models):
            raise FeaturelabError(
                f"--promotion-model must be one of --models ({','.join(self.models)}), "
                f"got {self.promotion_model!r}"
            )
        if self.recipe == "paper" and self.encoding not in ("auto", PAPER_ENCODING):
            raise FeaturelabError(
                f"--recipe paper uses ids, got --encoding {self.encoding}; omit --encoding"
            )
        if self.recipe == "paper" and self.detector == "screen":
            raise FeaturelabError(
                "--recipe paper does not support --detector screen, the default with --base-score; "
                "set another --detector and omit --base-score"
            )
        if self.base_score and self.custom_models:
            raise FeaturelabError(
                f"--base-score conflicts with the custom model {self.custom_models[0]!r} in "
                "--models, which is retrained; omit --base-score"
            )
        if self.base_score and (set(self.models) & set(NETWORKS) or self.uses_madex):
            raise FeaturelabError(
                "--base-score supports only the models logistic and lightgbm, and no MADEX "
                f"detector; got --models {','.join(self.models)} and --detector {self.detector}"
            )
        if self.update_every not in (None, "never"):
            parse_period_seconds(str(self.update_every))
        requires_history = self.encoding in TEMPORAL_FAMILIES or self.update_every not in (
            None,
            "never",
        )
        if requires_history and not self.history_period:
            raise FeaturelabError(
                "history features need --time, --recipe default, --encoding auto or history, "
                f"and an --update-every other than never; got --time {self.time or 'unset'}, "
                f"--recipe {self.recipe}, --encoding {self.encoding} and "
                f"--update-every {self.update_every or 'unset'}"
            )
        if self.mimic and not self.uses_madex:
            raise FeaturelabError(
                "--mimic requires a source model, which only a MADEX --detector trains; "
                f"got --detector {self.detector}"
            )
        top_k = self.top_k or DEFAULT_TOP_K
        if len(self.require) > top_k or (self.max_keys or top_k) < top_k:
            raise FeaturelabError(
                f"--top-k must be at least the number of --require crosses ({len(self.require)}) "
                f"and at most --max-keys ({self.max_keys or 'unset'}), got {top_k}"
            )
        if self.group and self.auc_within:
            raise FeaturelabError(
                f"--auc-within {self.auc_within!r} conflicts with --group {self.group!r}, which "
                "already reports the within-group AUC; omit --auc-within"
            )
        if conflicting_columns := set(self.columns) & set(self.drop):
            raise FeaturelabError(
                f"column {min(conflicting_columns)!r} is in both --columns and --drop; "
                "remove it from one"
            )
        role_by_column: dict[str | None, str] = {}
        for role in (*ROLE_SETTINGS, "categorical", "numeric", "lists", "drop"):
            setting_value = getattr(self, role)
            for column in setting_value if isinstance(setting_value, list) else [setting_value]:
                if column is not None and role_by_column.setdefault(column, role) != role:
                    conflicting_flags = f"--{role_by_column[column]} and --{role}".replace("_", "-")
                    raise FeaturelabError(
                        f"column {column!r} is in both {conflicting_flags}; remove it from one"
                    )
        return self

    @property
    def preset_definition(self) -> Preset:
        return PRESETS[self.preset] if self.preset else NO_PRESET

    @property
    def role_columns(self) -> list[str]:
        return [column for role in ROLE_SETTINGS if (column := getattr(self, role))]

    @property
    def typed_columns(self) -> list[str]:
        return self.categorical + self.numeric + self.lists

    @property
    def breakdown_columns(self) -> list[str]:
        """The columns by which the results are broken down. They need not be features."""
        return [*self.gain_by, *filter(None, [self.auc_within])]

    @property
    def referenced_columns(self) -> list[str]:
        """All column names that occur in the settings."""
        rule_columns = self.columns + self.drop + self.never_cross + self.allow_leaks
        return self.role_columns + self.typed_columns + self.breakdown_columns + rule_columns

    @property
    def custom_models(self) -> list[str]:
        return list(filter(is_custom_model, self.models))

    @property
    def uses_madex(self) -> bool:
        return self.detector.startswith("madex_")

    @property
    def history_period(self) -> int | None:
        """The refresh period in seconds, or None if history features are disabled."""
        allows_history = self.recipe == "default" and self.encoding in ("auto", *TEMPORAL_FAMILIES)
        if not (self.time and allows_history) or self.update_every == "never":
            return None
        return parse_period_seconds(self.update_every or "1d")

    @property
    def data_path(self) -> Location | None:
        return self.data or (
            get_home_directory() / "data" / self.preset_definition.data_file
            if self.preset_definition.data_file
            else None
        )

    @property
    def remote_output_directory(self) -> Location | None:
        return None if isinstance(self.out, Path) else self.out

    @property
    def resolved_promotion_model(self) -> ModelName:
        default_models = ["deepfm"] if "deepfm" in self.models else []
        return self.promotion_model or [*self.custom_models, *default_models, *self.models][0]

    @property
    def run_name(self) -> str:
        """The MLflow name: `--name`, or a default derived from the preset or data file name."""
        name_stem = self.preset or (self.data.name.split(".")[0] if self.data else "")
        return (
            self.name
            or "".join(character if character.isalnum() else "-" for character in name_stem)
            + "-crosses"
        )

    def get_max_crosses(self, is_long: bool) -> int:
        return self.top_k or min(
            LONG_LOG_TOP_K if is_long else DEFAULT_TOP_K, self.max_keys or LONG_LOG_TOP_K
        )

    def dump_groups(self, *groups: type[BaseModel]) -> dict[str, Any]:
        """Return the values of the settings that `groups` declare, as a JSON-serializable dict."""
        setting_names = {setting_name for group in groups for setting_name in group.model_fields}
        return self.model_dump(mode="json", include=setting_names)
