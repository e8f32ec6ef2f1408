"""The trainer of all networks, based on the BARS benchmark's procedure (Zhu et al., 2022)."""

import copy
import itertools
import math

import numpy as np
import torch

from featurelab.models.devices import resolve_device, use_seed
from featurelab.models.inputs import Checkpoint, Problem, evaluate_checkpoint
from featurelab.models.learner import Learner
from featurelab.models.networks.batches import generate_batches
from featurelab.models.networks.network import Network
from featurelab.models.networks.optimiser import Optimiser
from featurelab.models.networks.settings import Hyperparameters

MAX_BATCH_SIZE = 1024
MIN_STEPS = 32  # per epoch; small tables use smaller batches
MIN_EVALUATIONS_PER_EPOCH = 2  # on the validation rows
MAX_STEPS_PER_EVALUATION = 800  # approximate; limits training past a long log's optimum
PLATEAU_EVALUATIONS = 2  # consecutive evaluations without improvement
MIN_IMPROVEMENT = 1e-4  # in the objective's metric; less counts as a plateau
# On a small table, the AUC can plateau for 100 steps before a network learns the interactions.
MIN_DECAY_STEP = 250
MAX_DECAY_STEP = 3000  # on a long log; the first epoch always uses the initial rate
MAX_EPOCHS = 40
# A long log is trained for few epochs, so tuning on its sample must not favour slow settings.
SAMPLE_EPOCHS = 4  # the last one at the decayed learning rate
MAX_EXTRA_L2_DIVISOR = 10


class NetworkLearner(Learner):
    @property
    def tuner_name(self) -> str:
        """The name of DCN, whose tuned setting all networks use.

        DCN has no wide component that could compensate for a suboptimal setting.
        """
        return "dcn"

    def get_initial_setting(self, row_count: int) -> Hyperparameters:
        return Hyperparameters.from_row_count(row_count)

    def list_neighbours(self, setting: Hyperparameters, row_count: int) -> list[Hyperparameters]:
        return setting.list_neighbours(row_count)

    def scale_setting(self, setting: Hyperparameters, factor: float) -> Hyperparameters:
        """Return `setting` with L2 reduced for `factor` times as many rows.

        L2 is a prior, so its weight relative to the mean loss is inversely proportional to the row
        count. L2 is reduced further, since training runs for four epochs on a sample, but only for
        one or two on a long log.
        """
        return setting.scale_l2(1 / factor / min(factor, MAX_EXTRA_L2_DIVISOR))

    def get_explanation_setting(self, setting: Hyperparameters) -> Hyperparameters:
        return setting.limit_preset()

    def fit(
        self, problem: Problem, setting: Hyperparameters, seed: int, device: str
    ) -> tuple[Network, list[Checkpoint]]:
        return train_network(self.name, problem, setting, seed, resolve_device(device))


def train_network(
    name: str,
    problem: Problem,
    setting: Hyperparameters,
    seed: int,
    device: torch.device,
    epochs: int = MAX_EPOCHS,
) -> tuple[Network, list[Checkpoint]]:
    """Train the network `name` on `problem`, and return `(best_network, learning_curve)`.

    Validation uses a moving average of the weights. The learning rate is divided by 10 when the
    metric plateaus, or on a long log after `MAX_DECAY_STEP` steps.
    """
    train_examples, validation_examples = problem.train, problem.valid
    with use_seed(seed, device):
        batch_size = min(
            len(train_examples), int(np.clip(len(train_examples) // MIN_STEPS, 16, MAX_BATCH_SIZE))
        )
        evaluations_per_epoch = max(
            MIN_EVALUATIONS_PER_EPOCH, len(train_examples) // batch_size // MAX_STEPS_PER_EVALUATION
        )
        steps_per_evaluation = max(1, len(train_examples) // batch_size // evaluations_per_epoch)
        optimiser, batch_iterator = (
            Optimiser(name, problem, setting, steps_per_evaluation, device),
            generate_batches(train_examples, batch_size, device),
        )
        max_decay_step = MAX_DECAY_STEP if problem.is_long else math.inf
        if problem.is_sample:
            epochs, max_decay_step = (
                SAMPLE_EPOCHS,
                (SAMPLE_EPOCHS - 1) * evaluations_per_epoch * steps_per_evaluation,
            )
        learning_curve: list[Checkpoint] = []
        best_metric, best_state, plateau_count, has_decayed = -math.inf, {}, 0, False
        for _ in range(epochs * evaluations_per_epoch):
            for batch in itertools.islice(batch_iterator, steps_per_evaluation):
                optimiser.step(*batch)
            network = optimiser.get_averaged_network()
            network.uses_bfloat16_inference = True
            learning_curve.append(
                evaluate_checkpoint(optimiser.step_count, validation_examples, network)
            )
            plateau_count = (
                0
                if learning_curve[-1].metric > best_metric + MIN_IMPROVEMENT
                else plateau_count + 1
            )
            if learning_curve[-1].metric > best_metric:
                best_metric, best_state = (
                    learning_curve[-1].metric,
                    copy.deepcopy(network.state_dict()),
                )
            if has_decayed:
                if plateau_count >= (
                    1
                    if problem.is_long and evaluations_per_epoch > MIN_EVALUATIONS_PER_EPOCH
                    else PLATEAU_EVALUATIONS
                ):
                    break
            elif optimiser.step_count >= max(
                MIN_DECAY_STEP, evaluations_per_epoch * steps_per_evaluation
            ):
                has_plateaued = (
                    plateau_count >= PLATEAU_EVALUATIONS
                    and plateau_count * steps_per_evaluation >= setting.plateau_steps
                )
                if has_plateaued or optimiser.step_count >= max_decay_step:
                    plateau_count, has_decayed = 0, True
                    optimiser.restart_with_decayed_rate(best_state)
    network.load_state_dict(best_state)
    network.uses_bfloat16_inference = False
    return network, learning_curve
