"""The training step of a network, and the moving average of its weights."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featurelab.models.inputs import Problem
from featurelab.models.networks.cuda_graph import CudaGraphRunner
from featurelab.models.networks.lazy import LazyAdam
from featurelab.models.networks.network import Network
from featurelab.models.networks.settings import Hyperparameters

WIDE_LEARNING_RATE = 1e-2
SMOOTH_L2_FACTOR = 0.1


class Optimiser:
    """An Adam optimiser with an L2 penalty on the entire embedding table.

    A moving average of the weights is maintained over about `averaging_steps` steps.
    """

    def __init__(
        self,
        name: str,
        problem: Problem,
        setting: Hyperparameters,
        averaging_steps: int,
        device: torch.device,
    ) -> None:
        train_examples, l2_penalty = problem.train, setting.l2
        # On a GPU, a dense update is faster than finding a batch's rows, which needs a host sync.
        network = Network(name, problem.columns, setting.init_std, sparse=device.type == "cpu").to(
            device
        )
        network.bias.data += train_examples.objective.fit_intercept(
            train_examples.labels, train_examples.weights
        )
        self.network, self._averaged_network = network.train(), copy.deepcopy(network)
        self.averaging_steps, self.step_count, self.objective = (
            averaging_steps,
            0,
            train_examples.objective,
        )
        deep_embedding, wide_embedding = network.embedding, network.wide
        element_weights: list[Any] = [module.weights for module in network.list_embeddings]
        parameter_groups: list[dict[str, Any]] = [
            {"params": [*network.body.parameters(), network.bias]},
            {
                "params": [
                    deep_embedding.table,
                    *(module.vectors for module in network.list_embeddings),
                ],
                "weight_decay": l2_penalty,
            },
            {"params": [deep_embedding.smooth], "weight_decay": l2_penalty * SMOOTH_L2_FACTOR},
            {
                "params": [wide_embedding.table, wide_embedding.smooth, *element_weights],
                "lr": WIDE_LEARNING_RATE,
            },
        ]
        self.graph_runner = CudaGraphRunner() if device.type == "cuda" else None
        self.optimizer = torch.optim.Adam(
            parameter_groups, setting.learning_rate, fused=True, capturable=bool(self.graph_runner)
        )

        def compute_l2(variances: Any) -> Tensor:
            return (
                1
                / len(train_examples)
                / torch.tensor(variances, dtype=torch.float32, device=device)
            )

        wide_columns = [
            problem.columns[column_index] for column_index in network.wide_columns.tolist()
        ]
        variances = np.array([column.variance for column in wide_columns])
        self.wide_l2 = [
            (
                wide_embedding.table,
                compute_l2(variances.repeat(wide_embedding.table_sizes))[:, None],
            ),
            (
                wide_embedding.smooth,
                compute_l2(
                    [column.smooth_variance for column in wide_columns if column.ordered]
                ).view(-1, 1, 1),
            ),
        ]
        list_columns = [column for column in problem.columns if column.bags]
        self.wide_l2 += zip(
            element_weights,
            compute_l2([column.smooth_variance for column in list_columns]),
            strict=True,
        )
        rare_l2 = compute_l2(variances.repeat(wide_embedding.rare_sizes))
        self.lazy_optimisers = [
            (
                table,
                column_indices,
                LazyAdam(table.rare, averaged_table.rare, rows_l2, learning_rate),
            )
            for table, averaged_table, column_indices, rows_l2, learning_rate in (
                (
                    deep_embedding,
                    self._averaged_network.embedding,
                    network.embedded_columns,
                    l2_penalty,
                    setting.learning_rate,
                ),
                (
                    wide_embedding,
                    self._averaged_network.wide,
                    network.wide_columns,
                    rare_l2,
                    WIDE_LEARNING_RATE,
                ),
            )
            if len(table.rare)
        ]
        self.current_tensors, self.averaged_tensors = (
            [
                tensor
                for tensor_name, tensor in module.state_dict().items()
                if tensor.is_floating_point() and not tensor_name.endswith(".rare")
            ]
            for module in (self.network, self._averaged_network)
        )

    def step(self, codes: Tensor, labels: Tensor, weights: Tensor) -> None:
        """Update the parameters and their average on the batch `(codes, labels, weights)`.

        The batch size must be constant.
        """
        for table, column_indices, lazy_optimiser in self.lazy_optimisers:
            lazy_optimiser.apply_pending_updates(
                table.find_rare_codes(
                    self.network.mask_rare_lists(codes).index_select(1, column_indices)
                )[1]
            )
        if self.graph_runner:
            self.graph_runner(self._update_weights, codes, labels, weights)
        else:
            self._update_weights(codes, labels, weights)
        self.step_count += 1
        averaging_rate = max(1 / self.averaging_steps, 4 / (self.step_count + 3))
        torch._foreach_lerp_(self.averaged_tensors, self.current_tensors, averaging_rate)
        for _, _, lazy_optimiser in self.lazy_optimisers:
            lazy_optimiser.step(averaging_rate)

    def _update_weights(self, codes: Tensor, labels: Tensor, weights: Tensor) -> None:
        self.optimizer.zero_grad()
        self.objective.compute_batch_loss(labels, self.network(codes), weights).backward()
        for parameter, l2_penalty in self.wide_l2:
            if parameter.grad is not None:
                parameter.grad.addcmul_(parameter.detach(), l2_penalty)
        self.optimizer.step()

    def get_averaged_network(self) -> Network:
        for _, _, lazy_optimiser in self.lazy_optimisers:
            lazy_optimiser.apply_all_pending_updates()
        return self._averaged_network

    def restart_with_decayed_rate(self, state: dict[str, Tensor]) -> None:
        """Restore the weights from `state`, and divide the learning rates by 10."""
        self.get_averaged_network().load_state_dict(state)
        self.network.load_state_dict(state)
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] /= 10
        for _, _, lazy_optimiser in self.lazy_optimisers:
            lazy_optimiser.learning_rate /= 10
        self.graph_runner = (
            self.graph_runner and CudaGraphRunner()
        )  # a captured graph has the old rate
