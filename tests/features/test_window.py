"""Test the windows and priors that the history family derives from a log."""

import polars as pl
import pytest
from specs import generate_timed_log
from support import prepare_table

from featurelab.features.window import Horizons
from featurelab.selection.history_log import HistoryLog
from featurelab.selection.space import CrossSpace
from featurelab.spec.state.calendar import Calendar


def test_prior_rate_uses_the_row_weights(tmp_path):
    log = generate_timed_log().with_columns(weight=pl.when(y=1).then(1).otherwise(10))
    dataset = prepare_table(log, tmp_path, time="t", weight="weight")
    calendar = Calendar.from_first_time(log["t"].min(), 86_400, 0, "UTC", ())
    rate_aggregation = Horizons.from_log(HistoryLog(CrossSpace(dataset), calendar)).create_rate(1)
    training_rows = log[dataset.read_row_indices("train")]
    assert rate_aggregation.prior_rate == pytest.approx(
        training_rows["y"].sum() / training_rows["weight"].sum()
    )
