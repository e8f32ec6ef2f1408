"""Train any learner of the catalog by name."""

from featurelab.catalog import get_learner_entry
from featurelab.models.inputs import Checkpoint, Model, Problem
from featurelab.models.learner import Learner, Setting
from featurelab.models.networks.trainer import NetworkLearner


def create_learner(name: str) -> Learner:
    catalog_entry = get_learner_entry(name)
    return NetworkLearner(name) if catalog_entry.is_network else catalog_entry.load_class()(name)


def train_model(
    name: str, problem: Problem, setting: Setting, seed: int, device: str
) -> tuple[Model, list[Checkpoint]]:
    return create_learner(name).fit(problem, setting, seed, device)
