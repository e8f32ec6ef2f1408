"""Test the lasso estimators against the KKT conditions and a cvxpy reference solution."""

import itertools
import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from featurelab import FeaturelabError, estimators, find_interactions
from featurelab.estimators.designs import HierarchicalDesign, PairwiseDesign, PliableDesign
from featurelab.estimators.encoding import TableEncoder, Target
from featurelab.estimators.solver import PathSolver

METHODS = ["all_pairs_lasso", "hierarchical_lasso", "reluctant_lasso"]


def generate_regression_data(row_count=200, feature_count=20, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count))
    return X, X[:, 0] + X[:, 3] - X[:, 0] * X[:, 1] + rng.normal(size=row_count)


def build_encoded_table(class_count, has_categorical):
    X, y = generate_regression_data(120, 4)
    if has_categorical:
        X[:, 1] = np.digitize(X[:, 1], [-0.5, 0.5])
    y = np.digitize(y, [-0.7, 0.7][: class_count - 1]) if class_count else y
    return TableEncoder([1] * has_categorical, linear=True).fit(X, Target(y, "auto"))


def solve_with_cvxpy(design, table, terms, penalty):
    """Return the model outputs that minimize the mean loss plus `penalty` times the regularizer."""
    design_blocks = [
        np.hstack(
            [design.build_columns(table.x, component) for component in design.list_components(term)]
        )
        for term in terms
    ]
    coefficients = [cp.Variable((block.shape[1], table.output_count)) for block in design_blocks]
    intercept = cp.Variable((1, table.output_count))
    outputs = np.ones((len(table), 1)) @ intercept + sum(
        map(cp.matmul, design_blocks, coefficients)
    )
    if table.class_count > 2:
        true_class_logit_sum = cp.sum(cp.multiply(np.eye(table.class_count)[table.y], outputs))
        loss = cp.sum(cp.log_sum_exp(outputs, 1)) - true_class_logit_sum
    elif table.class_count:
        loss = cp.sum(cp.logistic(outputs)) - table.y @ outputs[:, 0]
    else:
        loss = cp.sum_squares(outputs[:, 0] - table.y) / 2
    regularizer = 0
    for term, term_coefficients in zip(terms, coefficients, strict=True):
        regularizer += design.get_penalty_weight(term) * cp.norm(term_coefficients, "fro")
        if isinstance(design, PliableDesign) and term not in design.unpenalised_terms:
            interaction_coefficients = term_coefficients[design.count_columns(term) :]
            regularizer += (1 - design.alpha) * cp.norm(
                interaction_coefficients, "fro"
            ) + design.alpha * cp.sum(cp.abs(interaction_coefficients))
    problem = cp.Problem(cp.Minimize(loss / len(table) + penalty * regularizer))
    problem.solve(cp.CLARABEL)
    return outputs.value


@pytest.mark.parametrize("has_categorical", [False, True])
@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize(
    "create_design",
    [
        lambda feature_by_column: PairwiseDesign(feature_by_column, 1.5),
        HierarchicalDesign,
        lambda feature_by_column: PliableDesign(feature_by_column, [1], 0.4),
    ],
)
def test_solution_satisfies_kkt_conditions_and_matches_cvxpy(
    create_design, class_count, has_categorical
):
    table = build_encoded_table(class_count, has_categorical)
    design = create_design(table.feature_by_column)
    solver = PathSolver(design, table)
    penalty = solver.max_penalty / 6
    solution = solver.solve_path(penalty)
    assert any(len(component) == 2 for component in solution.sum_by_component())

    terms = [(feature_index,) for feature_index in range(4)]
    terms += [] if isinstance(design, PliableDesign) else list(itertools.combinations(range(4), 2))
    for term in terms:  # a solution is a fixed point of the proximal step
        design_block = np.hstack(
            [design.build_columns(table.x, component) for component in design.list_components(term)]
        )
        coefficients = solution.terms.get(
            term, np.zeros((design_block.shape[1], table.output_count))
        )
        updated_coefficients = design.build_proximal_operator([term])(
            coefficients + design_block.T @ solver.residuals, penalty
        )
        np.testing.assert_allclose(updated_coefficients, coefficients, atol=2e-3 * penalty)
    actual_outputs, expected_outputs = (
        solution.compute_outputs(table.x),
        solve_with_cvxpy(design, table, terms, penalty),
    )
    if class_count > 2:
        actual_outputs, expected_outputs = (
            outputs - outputs.mean(1, keepdims=True)
            for outputs in (actual_outputs, expected_outputs)
        )
    np.testing.assert_allclose(actual_outputs, expected_outputs, atol=5e-3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("is_classification", [False, True])
def test_lasso_ranks_true_pair_first(method, is_classification):
    X, y = generate_regression_data(400)
    assert find_interactions(X, y > 0 if is_classification else y, method)[0].fields == (0, 1)


@pytest.mark.parametrize("seed", range(3))
def test_hierarchical_lasso_enforces_strong_hierarchy(seed):
    model = estimators.HierarchicalLassoRegressor(penalty=0.05).fit(
        *generate_regression_data(70, seed=seed)
    )
    pairs = [fields for fields in model.coef_ if len(fields) == 2]
    assert len(pairs) > 3
    assert all((field,) in model.coef_ for pair in pairs for field in pair)


def test_higher_interaction_penalty_selects_fewer_pairs():
    def count_pairs(interaction_penalty):
        model = estimators.AllPairsLassoRegressor(
            penalty=0.03, interaction_penalty=interaction_penalty
        )
        return len(model.fit(*generate_regression_data()).interactions_)

    assert count_pairs(1) > 3 * count_pairs(3) > 0


def generate_weather_data():
    """Return `(X, y)`, where the coefficient of `wind` is 3 in one city and 1 in the others."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(600, 3)), columns=["wind", "rain", "noise"])
    X["city"] = rng.choice(["north", "south", "east"], 600)
    y = X["wind"] * np.where(X["city"] == "north", 3, 1) + X["rain"] + 0.3 * rng.normal(size=600)
    return X, y


def test_pliable_lasso_selects_only_the_modified_coefficient():
    X, y = generate_weather_data()
    model = estimators.PliableLassoRegressor(modifiers=["city"]).fit(X, y)
    top_interaction, *other_interactions = model.interactions_
    assert top_interaction.fields == ("wind", "city")
    assert all(
        interaction.strength < 0.05 * top_interaction.strength for interaction in other_interactions
    )
    slopes = model.predict(X.assign(wind=1)[X.columns[::-1]]) - model.predict(X.assign(wind=0))
    assert slopes[X["city"] == "north"].mean() == pytest.approx(3, abs=0.15)


def test_pliable_lasso_rejects_unknown_modifier():
    model = clone(estimators.PliableLassoRegressor(modifiers=["city"]))
    with pytest.raises(FeaturelabError, match="modifiers must be"):
        model.set_params(modifiers=["town"]).fit(*generate_weather_data())


def test_regressor_supports_cross_validation():
    X, y = generate_regression_data(300, 6)
    assert cross_val_score(estimators.ReluctantLassoRegressor(), X, y, cv=2).mean() > 0.6


def test_unpickled_classifier_predicts_string_labels():
    X, y = generate_regression_data(300, 6)
    labels = np.array(["low", "mid", "high"])[np.digitize(y, [-1, 1])]
    model = pickle.loads(pickle.dumps(estimators.HierarchicalLassoClassifier().fit(X, labels)))
    assert model.score(X, labels) > 0.6
    np.testing.assert_allclose(model.predict_proba(X).sum(1), 1)


@pytest.mark.parametrize("task", ["Regressor", "Classifier"])
def test_lasso_passes_scikit_learn_estimator_checks(task):
    check_estimator(getattr(estimators, f"AllPairsLasso{task}")(penalty=0.01), on_skip=None)


def test_lasso_accepts_array_arguments_and_cv_splitter():
    rng = np.random.default_rng(0)
    X = pl.DataFrame(rng.integers(3, size=(200, 3)), ["a", "b", "c"])
    y = (X["a"] * X["b"]).to_numpy() + rng.normal(size=200)
    for categorical_columns in (np.array(["b"]), np.array([False, True, False])):
        model = estimators.AllPairsLassoRegressor(categorical=categorical_columns, cv=KFold(3)).fit(
            X, y
        )
        assert model.coef_["b",].size == 3
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
