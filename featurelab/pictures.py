"""Plots of interaction rankings and shape functions, as Matplotlib figures."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from featurelab.explain.ranking import Ranking

BLUE, ORANGE = "#2f62ad", "#f5b041"
MAX_HEAT_MAP_FIELDS = 40
MAX_MAIN_EFFECTS = 5
MAX_LINE_LENGTH = 80


class NotebookFigure(Figure):
    """A figure that renders inline in a notebook and needs no display. Save it with `savefig`."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), dpi=110, layout="constrained")

    def _repr_png_(self) -> bytes:
        self.savefig(stream := io.BytesIO(), format="png")
        return stream.getvalue()


def _format_label(text: Any, max_length: int = 28) -> str:
    """Return `text` truncated to `max_length`, with Matplotlib's mathtext delimiter `$` escaped."""
    text = str(text)
    return (text if len(text) <= max_length else text[: max_length - 1] + "…").replace("$", r"\$")


def _list_top_effects(ranking: Ranking, count: int) -> list[tuple[str, Sequence[Any]]]:
    """Return `(title, fields)` pairs for the top main effects and interactions of `ranking`.

    Only positive main effects are included, and at most `count` interactions.
    """
    main_effects = ranking.main_effects
    main_fields = [
        field
        for field in sorted(main_effects, key=lambda field: -main_effects[field])[:MAX_MAIN_EFFECTS]
        if main_effects[field] > 0
    ]
    interactions = [
        (f"#{rank}, strength {interaction.strength:.2g}", interaction.fields)
        for rank, interaction in enumerate(ranking[:count], 1)
    ]
    return [("main effects", main_fields), *interactions]


def heat_map(ranking: Ranking, axes: Axes | None = None) -> Any:
    """Plot the pairwise strengths in `ranking`, on `axes` if given, and return the figure."""
    total_strengths = dict.fromkeys(ranking.labels, 0.0)
    for field_pair, strength in ranking.pairs.items():
        total_strengths |= {field: total_strengths.get(field, 0) + strength for field in field_pair}
    top_fields = set(
        sorted(total_strengths, key=lambda field: -total_strengths[field])[:MAX_HEAT_MAP_FIELDS]
    )
    plotted_fields = [field for field in total_strengths if field in top_fields]
    strength_matrix = np.array(
        [
            [ranking.pairs.get((row_field, column_field), 0.0) for column_field in plotted_fields]
            for row_field in plotted_fields
        ]
    )
    strength_matrix = np.where(
        np.eye(len(plotted_fields)), np.nan, strength_matrix + strength_matrix.T
    )
    size_inches = 3 + 0.18 * len(plotted_fields)
    axes = axes or NotebookFigure(size_inches + 1, size_inches).subplots()
    tick_labels = [_format_label(ranking.format_fields([field])) for field in plotted_fields]
    axes.figure.colorbar(axes.imshow(strength_matrix, "Blues"), label="strength", shrink=0.7)
    axes.set_xticks(range(len(plotted_fields)), tick_labels, rotation=90)
    axes.set_yticks(range(len(plotted_fields)), tick_labels)
    return axes.figure


def on_image(ranking: Ranking, image: Any, segments: np.ndarray, count: int = 3) -> NotebookFigure:
    """Return a figure of `image`, and the `segments` of the top effects in `ranking`.

    There is one panel for the main effects, and one for each of the top `count` interactions.
    """
    pixels, panels = (
        np.asarray(image),
        [("image", np.unique(segments)), *_list_top_effects(ranking, count)],
    )
    figure = NotebookFigure(2.6 * len(panels), 2.6 * pixels.shape[0] / pixels.shape[1] + 0.4)
    for axes, (title, fields) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        axes.imshow(pixels, "gray")
        if title != "image":
            background_mask = ~np.isin(segments, list(fields))
            axes.imshow(np.dstack([np.ones((*background_mask.shape, 3)), 0.8 * background_mask]))
            for field in fields:
                axes.contour(segments == field, [0.5], colors=ORANGE, linewidths=1.5)
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    return figure


def highlight(ranking: Ranking, count: int = 3) -> NotebookFigure:
    """Return a figure of the text or DNA sequence in `ranking`, with its effects highlighted.

    There is one row for the main effects, and one for each of the top `count` interactions.
    """
    token_labels = ranking.labels
    is_dna = all(label[1:] == str(token_index) for token_index, label in token_labels.items())
    token_positions, column_offset, line_index = {}, 0, 0
    for field, label in token_labels.items():
        token = label[0] if is_dna else label
        if column_offset + len(token) > MAX_LINE_LENGTH:
            column_offset, line_index = 0, line_index + 1
        token_positions[field] = column_offset, line_index, token
        column_offset += len(token) + (not is_dna)
    top_effects, line_length = (
        _list_top_effects(ranking, count),
        MAX_LINE_LENGTH if line_index else column_offset,
    )
    figure = NotebookFigure(
        2 + 0.115 * line_length, 0.3 + 0.34 * len(top_effects) * (line_index + 1)
    )
    axes = figure.subplots()
    for effect_index, (_, fields) in enumerate(top_effects):
        for field, (token_column, token_line, token) in token_positions.items():
            token_line += effect_index * (line_index + 1)
            axes.text(
                token_column + len(token) / 2,
                token_line,
                token,
                ha="center",
                va="center",
                family="monospace",
                size=12,
                parse_math=False,
            )
            if field in fields:
                axes.barh(
                    token_line,
                    len(token),
                    0.8,
                    token_column,
                    color=ORANGE if effect_index else "#a9c4ec",
                )
    axes.set(
        xlim=(0, line_length),
        ylim=(len(top_effects) * (line_index + 1) - 0.5, -0.5),
        xticks=[],
        frame_on=False,
    )
    axes.set_yticks(
        np.arange(len(top_effects)) * (line_index + 1), [title for title, _ in top_effects]
    )
    axes.tick_params(length=0, pad=8)
    return figure


def plot_shape_functions(
    shape_functions: Mapping[tuple[Any, ...], tuple[Sequence[np.ndarray], np.ndarray]],
) -> NotebookFigure:
    """Return a figure with one plot per item of `shape_functions`.

    `shape_functions` maps `fields` to `(grids, values)`.
    """
    column_count = min(3, len(shape_functions))
    figure = NotebookFigure(4 * column_count, 3 * math.ceil(len(shape_functions) / column_count))
    curve_axes: list[Axes] = []  # they use one y scale, so effect sizes are comparable
    for subplot_index, (fields, (grids, function_values)) in enumerate(shape_functions.items(), 1):
        axes = figure.add_subplot(
            math.ceil(len(shape_functions) / column_count), column_count, subplot_index
        )
        axis_coordinates = [
            np.arange(len(grid)) if grid.dtype == object else grid for grid in grids
        ]
        if len(fields) == 2:
            max_magnitude = np.abs(function_values).max()
            mesh = axes.pcolormesh(
                *axis_coordinates,
                function_values.T,
                cmap="RdBu_r",
                vmin=-max_magnitude,
                vmax=max_magnitude,
            )
            figure.colorbar(mesh)
        else:
            if curve_axes:
                axes.sharey(curve_axes[0])
            curve_axes.append(axes)
            axes.plot(
                axis_coordinates[0],
                function_values,
                "o" if grids[0].dtype == object else "-",
                color=BLUE,
            )
            axes.grid(alpha=0.3)
        for axis, field, grid in zip((axes.xaxis, axes.yaxis), fields, grids, strict=False):
            axis.set_label_text(_format_label(field))
            if grid.dtype != object and len(grid) <= 4:
                axis.set_ticks(grid)
            elif grid.dtype == object:
                rotation_options: dict[str, Any] = (
                    {"rotation": 45, "ha": "right"} if axis is axes.xaxis else {}
                )
                tick_labels = [_format_label(category or "(missing)", 14) for category in grid]
                axis.set_ticks(range(len(grid)), tick_labels, fontsize=8, **rotation_options)
    return figure
