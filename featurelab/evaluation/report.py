"""Rendering of report.html: a single page without scripts or external resources."""

import base64
import itertools
import shlex
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import jinja2

from featurelab.catalog import FAMILIES, NETWORKS
from featurelab.estimators.mimic_learning import Mimic
from featurelab.evaluation.combinations import Combination
from featurelab.evaluation.descriptions import RankedInteraction, sort_features_by_gain
from featurelab.evaluation.results import Evaluation, Gain, Results
from featurelab.evaluation.serving import ServingCost
from featurelab.evaluation.summary import (
    format_attribution,
    format_headline,
    format_justification,
)
from featurelab.evaluation.tables import tabulate_rejections
from featurelab.settings import Settings

MAX_INTERACTION_COUNT = 15
MAX_HEAT_MAP_COLUMN_COUNT = 40
PLACEHOLDERS = ("decision", "promotion", "origin")  # the sections that are known only at the end


def render_report(
    name: str,
    is_generated: bool,
    group_column: str | None,
    evaluation: Evaluation,
    interactions: list[RankedInteraction],
    combinations: dict[str, list[Combination]],
    serving: ServingCost | None,
    mimic: Mimic | None,
) -> str:
    """Return the report HTML for `evaluation`, with placeholders for `complete_report`."""
    has_counts = bool(interactions and interactions[0].count)
    ranking = [
        (interaction.fields, interaction.count if has_counts else interaction.strength)
        for interaction in interactions
    ]
    pair_totals = _sum_values_by_pair(ranking)
    listed_features = [
        feature for feature in evaluation.features if feature.name not in combinations
    ]
    return _load_template("report.html").render(
        name=name,
        generated=is_generated,
        group=group_column,
        results=evaluation,
        interactions=ranking[:MAX_INTERACTION_COUNT],
        combinations=combinations,
        listed_features=sort_features_by_gain(listed_features),
        pair_totals=pair_totals,
        heat_map_columns=_select_heat_map_columns(list(evaluation.columns), pair_totals),
        crossed_pairs={
            pair for cross in evaluation.crosses for pair in itertools.permutations(cross.parts, 2)
        },
        headline=format_headline(evaluation),
        attribution=format_attribution(evaluation),
        rejections=tabulate_rejections(evaluation),
        ranking_statistic="count" if has_counts else "strength",
        networks=NETWORKS,
        families=FAMILIES,
        create_axis=_create_axis,
        serving=serving,
        mimic=mimic,
        dependence_png=mimic and base64.b64encode(mimic.plot()._repr_png_()).decode(),
    )


def complete_report(page: str, results: Results) -> str:
    """Return the HTML `page` with PLACEHOLDERS filled from `results`.

    The promotion decision is final only after it has been committed to the registry.
    """
    macros = _load_template("final.html").make_module(
        {
            "results": results,
            "justification": format_justification(results.promotion),
            "changed_settings": _format_changed_settings(results.settings),
        }
    )
    for placeholder_name in PLACEHOLDERS:
        page = page.replace(f"<!-- {placeholder_name} -->", getattr(macros, placeholder_name)(), 1)
    return page


def _format_changed_settings(settings: dict[str, Any]) -> dict[str, str]:
    """Return `{flag: shell-quoted value}` for the `settings` that differ from the defaults."""
    return {
        "--" + setting_name.replace("_", "-"): shlex.quote(
            ",".join(map(str, value if isinstance(value, list) else [value]))
        )
        for setting_name, value in settings.items()
        if value != Settings.model_fields[setting_name].default
    }


@cache
def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("featurelab.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    return environment.get_template(name)


def _create_axis(gains: Iterable[Gain | None]) -> Callable[[float], str]:
    """Return a function that maps a value to a CSS percentage on an axis spanning 0 and `gains`."""
    interval_bounds = [
        0.0,
        *(interval_bound for gain in gains if gain for interval_bound in gain.ci),
    ]
    axis_start, axis_length = (
        min(interval_bounds),
        (max(interval_bounds) - min(interval_bounds)) or 1,
    )
    return lambda value: f"{4 + 92 * (value - axis_start) / axis_length:.1f}%"


def _sum_values_by_pair(ranking: list[tuple[tuple[str, ...], float]]) -> Counter[tuple[str, ...]]:
    pair_totals: Counter[tuple[str, ...]] = Counter()
    for columns, value in ranking:
        pair_totals.update(dict.fromkeys(itertools.permutations(columns, 2), value))
    return pair_totals


def _select_heat_map_columns(
    columns: list[str], pair_totals: Counter[tuple[str, ...]]
) -> list[str]:
    """Return the `columns` with the highest sums in `pair_totals`, in input order."""
    column_totals: Counter[str] = Counter()
    for (column, _), pair_total in pair_totals.items():
        column_totals[column] += pair_total
    top_columns = sorted(columns, key=lambda column: -column_totals[column])[
        :MAX_HEAT_MAP_COLUMN_COUNT
    ]
    return [column for column in columns if column in top_columns]
