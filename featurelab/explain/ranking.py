"""The result type of every detector, and the aggregation of local rankings into a global one."""

import html
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FieldIndices = tuple[int, ...]  # in ascending order
MAX_INTERACTIONS_PER_ROW = 10
MIN_STRENGTH_RATIO = 0.1  # of the row's strongest interaction; weaker ones are noise
MAX_DISPLAY_ROWS = 10


@dataclass(frozen=True)
class Interaction:
    fields: tuple[Any, ...]  # column names, or indices
    strength: float


class Ranking(list[Interaction]):
    """Interactions in descending order of strength, with the detector's other outputs."""

    def __init__(self, items: Iterable[Interaction] = ()) -> None:
        super().__init__(items)
        self.labels: dict[Any, str] = {}  # display name of each field, such as its word
        self.main_effects: dict[Any, float] = {}
        self.pairs: dict[tuple[Any, ...], float] = {}  # includes pairs within a larger set
        self.fit: float | None = None  # held-out R² of the model that produced the ranking
        self.cutoff: int | None = None  # number of interactions selected by MLP-Cutoff

    def rename_fields(self, names: Sequence[Any]) -> "Ranking":
        """Return a copy with each field index replaced by its entry in `names`."""

        def get_field_names(fields: FieldIndices) -> tuple[Any, ...]:
            return tuple(names[field_index] for field_index in fields)

        renamed_ranking = Ranking(
            Interaction(get_field_names(interaction.fields), interaction.strength)
            for interaction in self
        )
        renamed_ranking.labels = {name: str(name) for name in names}
        renamed_ranking.main_effects = {
            names[field_index]: effect for field_index, effect in self.main_effects.items()
        }
        renamed_ranking.pairs = {
            get_field_names(pair): strength for pair, strength in self.pairs.items()
        }
        renamed_ranking.fit, renamed_ranking.cutoff = self.fit, self.cutoff
        return renamed_ranking

    def format_fields(self, fields: Sequence[Any]) -> str:
        return " × ".join(self.labels.get(field, str(field)) for field in fields)

    def __repr__(self) -> str:
        rows = self._format_rows()
        name_width = max(len(name) for name, _ in rows)
        return "\n".join(
            [
                *(f"{name:{name_width}}  {strength_text:>9}" for name, strength_text in rows),
                self._format_footer(),
            ]
        )

    def _repr_html_(self) -> str:
        column_titles, *rows = self._format_rows()
        body_html = "".join(
            f"<tr><td>{html.escape(name)}</td><td>{strength_text}</td></tr>"
            for name, strength_text in rows
        )
        header_html = "<tr><th>{}</th><th>{}</th></tr>".format(*column_titles)
        return f"<table>{header_html}{body_html}</table><small>{self._format_footer()}</small>"

    def _format_rows(self) -> list[tuple[str, str]]:
        rows = [
            (self.format_fields(interaction.fields), f"{interaction.strength:.3g}")
            for interaction in self[:MAX_DISPLAY_ROWS]
        ]
        return [("interaction", "strength"), *rows]

    def _format_footer(self) -> str:
        footer_parts = [f"{min(len(self), MAX_DISPLAY_ROWS)} of {len(self)} shown"]
        if self.cutoff is not None:
            footer_parts.append(f"cutoff {self.cutoff}")
        if self.fit is not None:
            footer_parts.append(f"held-out fit {self.fit:.2f}")
        return "; ".join(footer_parts)


def rank_interactions(strengths: Mapping[FieldIndices, float]) -> Ranking:
    """Return the ranking of `strengths`, excluding each set that is no stronger than a superset."""
    rounded_strengths = {
        fields: float(f"{strength:.5g}") for fields, strength in strengths.items() if strength > 0
    }
    ranking = Ranking()
    ranking.pairs = {
        fields: strength for fields, strength in rounded_strengths.items() if len(fields) == 2
    }
    higher_order_sets: list[set[int]] = []
    for fields in sorted(
        rounded_strengths, key=lambda fields: (-rounded_strengths[fields], -len(fields), fields)
    ):
        field_set = set(fields)
        if not any(field_set < superset for superset in higher_order_sets):
            ranking.append(Interaction(fields, rounded_strengths[fields]))
            if len(fields) > 2:
                higher_order_sets.append(field_set)
    return ranking


def drop_nested_sets(ranking: Sequence[Interaction]) -> list[Interaction]:
    """Return `ranking` with one set removed from every (subset, superset) pair.

    The superset is retained if it has at least half the strength of the subset. Otherwise the
    subset is retained.
    """
    excluded_interactions = {
        subset if 2 * superset.strength >= subset.strength else superset
        for subset, superset in itertools.permutations(ranking, 2)
        if set(subset.fields) < set(superset.fields)
    }
    return [interaction for interaction in ranking if interaction not in excluded_interactions]


def count_interactions(rankings: Iterable[Sequence[Interaction]]) -> list[dict[str, Any]]:
    """Return the global ranking of the per-row `rankings`, as a list of dictionaries.

    Each dictionary contains the `fields` of a set, the `count` of rows in which the set was
    detected, and its mean `strength` in those rows.
    """
    detection_counts: Counter[tuple[Any, ...]] = Counter()
    strength_sums: defaultdict[tuple[Any, ...], float] = defaultdict(float)
    for ranking in rankings:
        # Reversed, so that a duplicate set keeps its greater strength.
        for fields, strength in {
            interaction.fields: interaction.strength
            for interaction in ranking[:MAX_INTERACTIONS_PER_ROW][::-1]
        }.items():
            if strength >= MIN_STRENGTH_RATIO * ranking[0].strength:
                detection_counts[fields] += 1
                strength_sums[fields] += strength
    return [
        {
            "fields": list(fields),
            "count": detection_counts[fields],
            "strength": strength_sums[fields] / detection_counts[fields],
        }
        for fields in sorted(
            detection_counts, key=lambda fields: (-detection_counts[fields], -strength_sums[fields])
        )
    ]
