"""Helpers that run the search for static features on a generated table."""

import torch
from support import prepare_table

from featurelab.features.family import create_phases
from featurelab.pipeline.arms import Arm, write_priors
from featurelab.pipeline.reference_model import create_key_evaluator
from featurelab.selection.family import SearchOptions
from featurelab.selection.phases import Search
from featurelab.selection.policy import CROSS_FIT_POLICY, HOLDOUT_POLICY
from featurelab.selection.records import Proposal, select_strongest


def create_evaluator(table, directory, is_long=False, device="cpu", **settings):
    dataset = prepare_table(table, directory, **settings)
    write_priors(dataset.directory, Arm(dataset))
    dataset.is_long = is_long
    arm = Arm(dataset, priors=dataset.directory)
    return create_key_evaluator(arm, None, 0, torch.device(device), directory)


def select_features(evaluator, suggestions=(), top_k=40, policy=None, screen_policy=None):
    """Run the search with `evaluator`, and return the selected features by descending gain."""
    dataset, search_options = evaluator.space.dataset, SearchOptions(top_k, max_order=4)
    phases = create_phases(dataset, search_options, is_temporal=False)
    if screen_policy:
        phases[0][0].screen_policy = screen_policy
    proposals = [
        Proposal(tuple(map(dataset.feature_names.index, column_names)), ("test",))
        for column_names in suggestions
    ]
    policy = policy or (HOLDOUT_POLICY if dataset.is_long else CROSS_FIT_POLICY)
    search_result = Search(phases, search_options, policy, proposals).select_features(evaluator)
    return select_strongest(search_result.features, top_k)


def get_column_names(evaluator, features):
    return [
        tuple(
            evaluator.space.dataset.feature_names[column_index] for column_index in feature.columns
        )
        for feature in features
    ]
