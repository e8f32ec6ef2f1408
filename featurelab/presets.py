"""Column schemas and default settings for public click logs."""

from dataclasses import dataclass, field
from typing import Any

CRITEO_NUMERIC_COLUMNS = [f"I{i}" for i in range(1, 14)]
CRITEO_CATEGORICAL_COLUMNS = [f"C{i}" for i in range(1, 27)]
AVAZU_CATEGORICAL_COLUMNS = [
    *("hour", "C1", "banner_pos", "site_id", "site_domain", "site_category", "app_id"),
    *("app_domain", "app_category", "device_id", "device_ip", "device_model", "device_type"),
    *("device_conn_type", *(f"C{i}" for i in range(14, 22))),
]


@dataclass(frozen=True)
class Preset:
    defaults: dict[str, Any]  # default settings, which explicit ones override
    data_file: str = ""  # the default data path, relative to FEATURELAB_HOME/data
    download_url: str = ""
    column_names: list[str] = field(default_factory=list)  # column names, for a headerless file
    numeric: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    drop: list[str] = field(default_factory=list)
    patterns: dict[str, str] = field(default_factory=dict)  # by column: a regex to extract


PRESETS = {
    "criteo": Preset(
        {"label": "label", "no_header": True},
        data_file="criteo/train.txt",
        download_url="https://www.kaggle.com/c/criteo-display-ad-challenge",
        column_names=["label", *CRITEO_NUMERIC_COLUMNS, *CRITEO_CATEGORICAL_COLUMNS],
        numeric=CRITEO_NUMERIC_COLUMNS,
        categorical=CRITEO_CATEGORICAL_COLUMNS,
    ),
    "avazu": Preset(
        {"label": "click"},
        data_file="avazu/train.gz",
        download_url="https://www.kaggle.com/c/avazu-ctr-prediction",
        categorical=AVAZU_CATEGORICAL_COLUMNS,
        drop=["id"],
        patterns={"hour": "([0-9][0-9])$"},  # YYMMDDHH -> the hour of day
    ),
    "demo": Preset(
        {
            "label": "click",
            "models": ["wide_deep", "deepfm", "dcn", "xdeepfm", "autoint"],
            "top_k": 6,
        }
    ),
}
NO_PRESET = Preset({})
