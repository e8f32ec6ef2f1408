"""The stage that writes report.html, except for its promotion section."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from featurelab.estimators.mimic_learning import Mimic
from featurelab.evaluation.combinations import find_top_combinations
from featurelab.evaluation.report import render_report
from featurelab.evaluation.serving import BATCH_ROW_COUNT, measure_serving_cost
from featurelab.models.custom import CustomModel
from featurelab.models.logistic import fit_logistic
from featurelab.pipeline.arms import Arm, SavedSpec
from featurelab.pipeline.context import Run
from featurelab.pipeline.detect import Rankings
from featurelab.pipeline.evaluate import SavedEvaluation
from featurelab.pipeline.fits import Fit
from featurelab.selection.space import CrossSpace
from featurelab.spec.codes import FIRST
from featurelab.spec.graph import sort_nodes
from featurelab.spec.ops import Buckets, Field
from featurelab.spec.serialization import serialize_nodes

MIMIC_ROWS = 20_000


def generate_report(
    run: Run,
    saved_evaluation: SavedEvaluation,
    rankings: Rankings,
    spec: SavedSpec,
    baseline: Arm,
    source: Fit | None,
) -> Path:
    """Render the report of `saved_evaluation` in a job, and return the HTML file's path."""
    settings = run.settings
    job = run.create_job(
        "report",
        write_report,
        Path,
        saved_evaluation=saved_evaluation,
        rankings=rankings,
        spec=spec,
        baseline=baseline,
        source=source if settings.mimic else None,
        name=settings.run_name,
        is_generated=settings.preset == "demo",
        group=settings.group or settings.auc_within,
    )
    return run.execute_job_without_pool("report", job) / "report.html"


def write_report(
    directory: Path,
    saved_evaluation: SavedEvaluation,
    rankings: Rankings,
    spec: SavedSpec,
    baseline: Arm,
    source: Fit | None,
    name: str,
    is_generated: bool,
    group: str | None,
) -> None:
    dataset, cross_spec = baseline.data, spec.load_spec()
    train_sample, cross_space = dataset.load_sample("train"), CrossSpace(dataset)
    train_examples = baseline.load_examples("train", dataset.sample_row_count)
    expected_labels = train_examples.objective.compute_mean(
        train_examples.compute_logits(fit_logistic(baseline.load_columns(), train_examples))
    )
    serialized_fields, all_codes = (
        list(map(_serialize_field, cross_space.fields)),
        cross_space.get_all_codes(train_sample),
    )
    top_combinations = {
        cross.name: find_top_combinations(
            cross.lookup.table,
            [all_codes[serialized_fields.index(_serialize_field(field))] for field in cross.fields],
            [field.list_labels() for field in cross.fields],
            train_sample,
            expected_labels,
        )
        for cross in cross_spec.crosses
        if cross.has_implicit_encoding and cross.lookup
    }
    report_html = render_report(
        name,
        is_generated,
        group,
        saved_evaluation.evaluation,
        rankings.interactions,
        top_combinations,
        measure_serving_cost(
            cross_spec,
            spec.directory / "spec",
            dataset.read_raw_sample("valid", cross_spec.columns, BATCH_ROW_COUNT),
        ),
        _fit_mimic(baseline, source) if source else None,
    )
    (directory / "report.html").write_text(report_html, encoding="utf-8")


def _serialize_field(field: Field) -> list[dict[str, Any]]:
    """Return the serialized nodes of `field`, which are unchanged by saving and loading `field`."""
    return serialize_nodes(sort_nodes([field]))


def _fit_mimic(baseline: Arm, source: Fit) -> Mimic:
    """Return a `Mimic` fitted to the logits of `source` on a training sample of `baseline`.

    The trees receive the model's inputs in decoded form: category labels and upper bin edges.
    """
    train_examples, input_columns = baseline.load_examples("train", MIMIC_ROWS), {}
    for field, codes in zip(baseline.data.features, train_examples.codes[:].T, strict=False):
        if isinstance(field, Buckets):
            bin_edges = field.edges or (0,)
            last_upper_edge = bin_edges[-1] + (
                bin_edges[-1] - bin_edges[-2] if len(bin_edges) > 1 else 1
            )
            input_columns[field.column] = np.r_[[np.nan] * FIRST, bin_edges, last_upper_edge][codes]
        else:
            input_columns[field.column] = np.array(field.list_labels(), object)[codes]
    model = source.load_model("cpu")
    model_examples = replace(baseline, is_exact=isinstance(model, CustomModel)).load_examples(
        "train", MIMIC_ROWS
    )
    return Mimic(input_columns, model_examples.compute_logits(model), seed=0)
