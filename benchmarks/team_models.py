"""Two example custom models, which `custom_model.py` passes to --models."""

from typing import Any, Self

import lightgbm
import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import KFold
from sklearn.preprocessing import QuantileTransformer, TargetEncoder

VALIDATION_FRACTION = 0.1  # fraction of rows held out for early stopping
MAX_CARDINALITY = 50  # a column of higher cardinality is replaced by its encodings
EMBEDDING_DIM, BATCH_SIZE, MAX_EPOCHS = 8, 1024, 12


def sample_validation_mask(row_count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random(row_count) < VALIDATION_FRACTION


class TargetEncodedTrees:
    """LightGBM with count encoding and cross-fitted target encoding of categorical columns."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def fit(self, X: pd.DataFrame, y: np.ndarray) -> Self:
        codes = _get_category_codes(X)
        self.counts = {
            column_name: np.bincount(codes[column_name], minlength=_get_cardinality(X[column_name]))
            for column_name in codes
        }
        self.target_encoder = TargetEncoder(cv=KFold(5, shuffle=True, random_state=self.seed))
        features, valid_mask = (
            self._build_features(X, self.target_encoder.fit_transform(codes, y), 1),
            sample_validation_mask(len(X), self.seed),
        )
        lightgbm_parameters = {
            "objective": "binary",
            "metric": "auc",
            "learning_rate": 0.08,
            "verbose": -1,
        }
        lightgbm_parameters |= {"feature_fraction": 0.4, "lambda_l2": 10, "seed": self.seed}
        train_set, valid_set = (
            lightgbm.Dataset(features[mask], y[mask]) for mask in (~valid_mask, valid_mask)
        )
        callbacks: list[Any] = [lightgbm.early_stopping(30, verbose=False)]
        self.booster = lightgbm.train(
            lightgbm_parameters, train_set, 600, [valid_set], callbacks=callbacks
        )
        return self

    def _build_features(self, X: pd.DataFrame, rates: np.ndarray, self_count: int) -> pd.DataFrame:
        codes = _get_category_codes(X)
        category_counts = [
            self.counts[column_name][codes[column_name]] - self_count for column_name in codes
        ]
        passthrough_columns = X.drop(
            columns=[
                column_name
                for column_name in codes
                if _get_cardinality(X[column_name]) > MAX_CARDINALITY
            ]
        )
        counter_features = pd.DataFrame(
            np.column_stack([rates, *category_counts]), X.index
        ).add_prefix("counter_")
        return pd.concat([passthrough_columns, counter_features], axis=1)

    def predict_proba(self, X: pd.DataFrame) -> Any:
        return self.booster.predict(
            self._build_features(X, self.target_encoder.transform(_get_category_codes(X)), 0)
        )


class EmbeddingNetwork(torch.nn.Module):
    """An MLP over embeddings and quantile-normalized numeric columns."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed

    def fit(self, X: pd.DataFrame, y: np.ndarray) -> Self:
        torch.manual_seed(self.seed)
        cardinalities = [_get_cardinality(X[column_name]) for column_name in _get_category_codes(X)]
        self.offsets = torch.tensor(np.cumsum([0, *cardinalities[:-1]]))
        self.scaler = QuantileTransformer(n_quantiles=100, random_state=0).fit(
            _get_numeric_values(X)
        )
        self.embedding_table = torch.nn.Parameter(
            0.01 * torch.randn(sum(cardinalities), EMBEDDING_DIM)
        )
        input_width = len(cardinalities) * EMBEDDING_DIM + _get_numeric_values(X).shape[1]
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(input_width, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
        )
        parameter_groups = [
            {"params": [self.embedding_table], "weight_decay": 1e-4},
            {"params": self.layers.parameters()},
        ]
        optimizer = torch.optim.Adam(parameter_groups, 5e-3, fused=True)  # type: ignore[arg-type]
        inputs, labels = self._build_inputs(X), torch.tensor(y, dtype=torch.float32)
        valid_mask = torch.tensor(sample_validation_mask(len(X), self.seed))

        def compute_loss(row_indices: torch.Tensor) -> torch.Tensor:
            logits = self(*(tensor[row_indices] for tensor in inputs))
            return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[row_indices])

        best_loss, best_state, train_indices = np.inf, {}, (~valid_mask).nonzero()[:, 0]
        for _ in range(MAX_EPOCHS):
            for row_indices in train_indices[torch.randperm(len(train_indices))].split(BATCH_SIZE):
                optimizer.zero_grad()
                compute_loss(row_indices).backward()
                optimizer.step()
            if (valid_loss := compute_loss(valid_mask).item()) >= best_loss:
                break
            best_loss, best_state = (
                valid_loss,
                {key: tensor.clone() for key, tensor in self.state_dict().items()},
            )
        self.load_state_dict(best_state)
        return self

    def _build_inputs(self, X: pd.DataFrame) -> tuple[torch.Tensor, torch.Tensor]:
        numeric_values = np.nan_to_num(4 * self.scaler.transform(_get_numeric_values(X)) - 2)
        return torch.tensor(_get_category_codes(X).to_numpy("int64")), torch.tensor(
            numeric_values, dtype=torch.float32
        )

    def forward(self, codes: torch.Tensor, numeric_values: torch.Tensor) -> torch.Tensor:
        embeddings = self.embedding_table.index_select(0, (codes + self.offsets).flatten()).view(
            len(codes), -1
        )
        return self.layers(torch.cat([embeddings, numeric_values], 1))[:, 0]

    @torch.no_grad()
    def predict_proba(self, X: pd.DataFrame) -> np.ndarray:
        return self(*self._build_inputs(X)).sigmoid().numpy()


def _get_category_codes(X: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {column_name: X[column_name].cat.codes for column_name in X.select_dtypes("category")}
    )


def _get_cardinality(column: pd.Series) -> int:
    return len(column.cat.categories)


def _get_numeric_values(X: pd.DataFrame) -> np.ndarray:
    """Return the numeric columns of `X` plus a zero column, so that the matrix is never empty."""
    return np.c_[X.select_dtypes("number").to_numpy(float), np.zeros(len(X))]
