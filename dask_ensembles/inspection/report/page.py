"""Collect a report's data and render its page. Metrics use all rows; the explanations use a sample."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jinja2
import numpy as np
import pandas as pd

from dask_ensembles.dataset.partitions import Partition
from dask_ensembles.display import escape_unprintable, format_html_table
from dask_ensembles.inspection.context import PredictionContext, take_sample
from dask_ensembles.inspection.description import Description
from dask_ensembles.inspection.evaluation import Evaluator, evaluate_model
from dask_ensembles.inspection.partial_dependence import (
    compute_partial_dependence,
    find_categorical_feature,
    is_flat_column,
)
from dask_ensembles.inspection.permutation_importance import compute_permutation_importance
from dask_ensembles.inspection.report import plots
from dask_ensembles.inspection.report.plots import render_figure
from dask_ensembles.inspection.report.tree_preview import TreePreviewNode
from dask_ensembles.metrics.evaluation import Evaluation, format_metric_name
from dask_ensembles.runtime.base import TaskContext

MAX_SAMPLE_ROWS = 10_000
MAX_PERMUTED_COLUMNS, N_REPEATS = 50, 3
MAX_DEPENDENCE_COLUMNS, NUMERIC_GRID_POINTS, CATEGORICAL_GRID_POINTS = 6, 16, 10


class ReportData(NamedTuple):
    """The parts of a report that are computed from data."""

    evaluation: Evaluation
    n_sampled: int
    importances: pd.DataFrame
    dependences: list[tuple[pd.DataFrame, bool]]  # a partial dependence, and whether its column is categorical
    residuals: np.ndarray | None  # (2, n_sampled): a regressor's targets and predictions


def collect_report_data(context: PredictionContext, evaluator: Evaluator, gains: pd.Series | None) -> ReportData:
    """Evaluate the model, permute the columns with the largest `gains`, and vary the most important of those."""
    schema, evaluation = context.ensemble.aggregator.schema, evaluate_model(context, evaluator)
    sampled = context.open_sample(take_sample(context, context.dataset.required_columns, MAX_SAMPLE_ROWS))
    indices = {name: index for index, name in enumerate(schema.columns)}
    permuted = schema.columns if gains is None else gains.nlargest(MAX_PERMUTED_COLUMNS).index
    importances = compute_permutation_importance(
        context if evaluator.is_grouped else sampled,  # a sample of rows would split the groups
        dataclasses.replace(evaluator, threshold=None),
        {name: [indices[name]] for name in permuted},
        scoring=None,
        n_repeats=N_REPEATS,
        seed=0,
    )
    flat_columns = [indices[name] for name in importances.index if is_flat_column(schema, indices[name])]
    dependences = []
    for column in flat_columns[:MAX_DEPENDENCE_COLUMNS]:
        is_categorical = find_categorical_feature(schema, column) is not None
        resolution = CATEGORICAL_GRID_POINTS if is_categorical else NUMERIC_GRID_POINTS
        dependences.append((compute_partial_dependence(sampled, [column], resolution, {}), is_categorical))
    residuals = None
    if "rmse" in evaluation:
        batches = sampled.sum_over_partitions(partial(_predict_with_targets, evaluator), "Predicting")
        residuals = np.hstack([pairs for _, pairs in sorted(batches, key=itemgetter(0))])
    return ReportData(evaluation, sampled.dataset.n_rows, importances, dependences, residuals)


def _predict_with_targets(
    evaluator: Evaluator, partition: Partition, context: TaskContext
) -> list[tuple[int, np.ndarray]]:
    """Return the first row index of each batch, and its targets and predictions as (2, n_rows)."""
    predictor, reader = evaluator.predictor, evaluator.target_reader
    return [
        (batch.first_row, np.array([reader.read_targets(batch)[0], predictor.transform_predictions(raw_predictions)]))
        for batch, raw_predictions in predictor.predict_partition(partition, context, reader.columns)
    ]


def render_report(description: Description, tree: TreePreviewNode | None, data: ReportData | None) -> bytes:
    """Return the HTML page. Without `data`, the metrics are the out-of-bag ones, if there are any."""
    evaluation = description.out_of_bag if data is None else data.evaluation
    figures = {
        "Predictive performance": list(_render_performance(description, evaluation, data)),
        "Importance and partial dependence": list(_render_explanations(description, data)),
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"table": format_html_table, "printable": escape_unprintable}
    details = {title: table for title, table in description.build_tables().items() if not table.columns.empty}
    page = environment.get_template("page.html").render(
        description=description, evaluation=evaluation, data=data, figures=figures, tree=tree, details=details
    )
    return page.encode(errors="backslashreplace")


def _render_performance(
    description: Description, evaluation: Evaluation | None, data: ReportData | None
) -> Iterator[tuple[str, str]]:
    """Yield the caption and the data URL of each figure of predictive performance."""
    for metric, curve in description.curves.items():
        yield "Learning curve", render_figure(plots.plot_learning_curve, metric, curve)
    if evaluation is not None and evaluation.curves:
        yield "ROC curve", render_figure(plots.plot_roc_curve, evaluation)
        yield "Calibration", render_figure(plots.plot_calibration_curve, evaluation)
    if evaluation is not None and evaluation.labels:
        yield "Confusion matrix", render_figure(plots.plot_confusion_matrix, evaluation)
    if data is not None and data.residuals is not None:
        yield "Residuals", render_figure(plots.plot_residuals, *data.residuals)
        yield "Distribution of the residuals", render_figure(plots.plot_residual_histogram, *data.residuals)


def _render_explanations(description: Description, data: ReportData | None) -> Iterator[tuple[str, str]]:
    """Yield the caption and the data URL of each figure of importance or partial dependence."""
    if data is not None:
        table = data.importances
        label = f"worsening of {format_metric_name(table.attrs['metric'])}"
        yield "Permutation importance", render_figure(plots.plot_bars, table["importance"], label, table["std"])
    if "gain" in description.columns:
        yield "Gain in training", render_figure(plots.plot_bars, description.columns["gain"], "fraction of the gain")
    for table, is_categorical in data.dependences if data else []:
        yield f"Partial dependence on {table.index.name}", render_figure(plots.plot_dependence, table, is_categorical)
