"""Test the state of the working model after forward selection prunes its trailing features."""

import pytest
from searches import create_evaluator
from support import generate_click_log

from featurelab.features.family import create_family
from featurelab.selection.forward import Selection, select_forward
from featurelab.selection.policy import AcceptancePolicy
from featurelab.selection.records import Proposal


def test_pruned_feature_leaves_the_working_model(tmp_path):
    planted_crosses = [("site", "ad"), ("p", "q")]
    evaluator = create_evaluator(
        generate_click_log(8000, planted_crosses), tmp_path
    ).add_main_effects()
    feature_names = evaluator.space.dataset.feature_names
    proposals = [
        Proposal(tuple(map(feature_names.index, column_names))) for column_names in planted_crosses
    ]
    policy = AcceptancePolicy(negligible_fraction=1, negligible_z=1e9)
    selection = select_forward([create_family("id")], proposals, Selection(evaluator), policy, 5)
    assert [trial.is_accepted for trial in selection.trials] == [True, True]
    [feature] = selection.features
    assert evaluator.loss - selection.evaluator.loss == pytest.approx(feature.gain)
