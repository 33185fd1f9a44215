"""The report's figures. Each `plot_` function draws on its `axes`."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from dask_ensembles.display import escape_unprintable
from dask_ensembles.metrics.evaluation import Evaluation, format_metric_name

MAX_BARS, MAX_LINES, MAX_CLASSES = 15, 10, 12
_BLUE, _GREY = "#2563a8", "#9aa3ad"
_STYLE: Any = {
    "text.parse_math": False,  # a "$" in a column name or label is literal
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.use_mathtext": False,
    "axes.prop_cycle": cycler(color=[_BLUE, *matplotlib.color_sequences["tab10"][1:]]),
    "legend.frameon": False,
}


def render_figure[**P](plot: Callable[Concatenate[Axes, P], None], *args: P.args, **kwargs: P.kwargs) -> str:
    """Call `plot` on the axes of a new figure, and return the figure as an SVG data URL."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        figure, image = Figure((4.0, 2.9), layout="constrained"), io.BytesIO()
        plot(figure.subplots(), *args, **kwargs)
        figure.savefig(image, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def plot_learning_curve(axes: Axes, metric: str, curve: pd.DataFrame) -> None:
    """Plot `metric` against the round or member count, with a line for each column of `curve`."""
    columns = [curve[name].dropna() for name in curve]
    lines = [axes.plot(values, marker="o" if len(values) < 15 else "", markersize=3)[0] for values in columns]
    _add_legend(axes, lines, curve)
    axes.set(xlabel=curve.index.name, ylabel=escape_unprintable(format_metric_name(metric)))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def plot_roc_curve(axes: Axes, evaluation: Evaluation) -> None:
    """Plot the ROC curve of each class against the rest."""
    _plot_class_curves(axes, evaluation, "false_positive_rate", "true_positive_rate")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")


def plot_calibration_curve(axes: Axes, evaluation: Evaluation) -> None:
    """Plot each class's observed frequency against its predicted probability."""
    _plot_class_curves(axes, evaluation, "predicted", "observed", marker="o")
    axes.set(xlabel="predicted probability", ylabel="observed fraction")


def _plot_class_curves(axes: Axes, evaluation: Evaluation, x: str, y: str, marker: str = "") -> None:
    """Plot the entries `x` and `y` of each class's curves, and the diagonal."""
    shown = list(evaluation.curves.items())[:MAX_LINES]
    lines = [axes.plot(curves[x], curves[y], marker=marker, markersize=3)[0] for _, curves in shown]
    limit = max(max(curves[x] + curves[y]) for _, curves in shown)
    axes.plot([0, limit], [0, limit], color=_GREY, linestyle="--", linewidth=1, zorder=0)
    _add_legend(axes, lines, [evaluation.labels[index] for index, _ in shown])


def plot_confusion_matrix(axes: Axes, evaluation: Evaluation) -> None:
    """Plot the weights of the most frequent classes, shaded by their fraction of each true class."""
    totals = evaluation.confusion.sum(axis=1)
    shown = np.sort(np.argsort(-totals, kind="stable")[:MAX_CLASSES])
    matrix, labels = evaluation.confusion[np.ix_(shown, shown)], [evaluation.labels[index] for index in shown]
    fractions = matrix / np.maximum(totals[shown, None], 1e-300)
    ticks, names, is_dense = np.arange(len(shown)) + 0.5, _truncate_labels(labels, 14), len(shown) > 4
    axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1)
    for (true, predicted), weight in np.ndenumerate(matrix):
        color = "white" if fractions[true, predicted] > 0.55 else "black"
        text = f"{weight:,.0f}" if weight >= 100 else f"{weight:.3g}"
        axes.text(predicted + 0.5, true + 0.5, text, ha="center", va="center", color=color, size=6 if is_dense else 10)
    axes.set_xticks(ticks, names, rotation=45 if is_dense else 0, ha="right" if is_dense else "center")
    axes.set_yticks(ticks, names)
    axes.set(xlabel="predicted", ylabel="true", ylim=(len(shown), 0))


def plot_residuals(axes: Axes, targets: np.ndarray, predictions: np.ndarray) -> None:
    """Plot each row's residual against its prediction."""
    axes.plot(predictions, targets - predictions, ".", markersize=3, markeredgewidth=0, alpha=0.4, rasterized=True)
    axes.axhline(0, color=_GREY, linestyle="--", linewidth=1)
    axes.set(xlabel="prediction", ylabel="residual (target - prediction)")
    axes.figure.set_dpi(200)


def plot_residual_histogram(axes: Axes, targets: np.ndarray, predictions: np.ndarray) -> None:
    """Plot the distribution of the residuals."""
    residuals = (targets - predictions).clip(-1e18, 1e18)
    margin = 1e-6 * np.abs(residuals).max() or 1.0  # so that the range is not empty if all are equal
    axes.hist(residuals, 40, range=(residuals.min() - margin, residuals.max() + margin))
    axes.set(xlabel="residual (target - prediction)", ylabel="rows")


def plot_bars(axes: Axes, values: pd.Series, label: str, errors: pd.Series | None = None) -> None:
    """Plot the largest `values` as horizontal bars, with optional error bars."""
    largest = values.fillna(0).nlargest(MAX_BARS)
    axes.barh(range(len(largest)), largest, xerr=None if errors is None else errors[largest.index].fillna(0))
    axes.set_yticks(range(len(largest)), _truncate_labels(largest.index))
    axes.set(xlabel=escape_unprintable(label), ylim=(len(largest) - 0.4, -0.6))


def plot_dependence(axes: Axes, table: pd.DataFrame, is_categorical: bool) -> None:
    """Plot the partial dependence on one column: lines for numbers and timestamps, and otherwise dots."""
    is_binary, grid = table.shape[1] == 2, table.index
    table = table.iloc[:, 1:] if is_binary else table.iloc[:, :MAX_LINES]
    label = _truncate_labels(table)[0] if table.shape[1] == 1 else "probability"
    is_continuous = pd.api.types.is_numeric_dtype(grid) or isinstance(grid, pd.DatetimeIndex)
    if is_categorical or not is_continuous or grid.isna().all():
        lines = axes.plot(table.to_numpy(), range(len(table)), "o", markersize=5)
        axes.set_yticks(range(len(table)), _truncate_labels("(missing)" if pd.isna(value) else value for value in grid))
        axes.set(xlabel=label, ylim=(len(table) - 0.5, -0.5))
        axes.grid(axis="y", color="#e5e8ec")
    else:
        present = table[grid.notna()]
        x = present.index if isinstance(grid, pd.DatetimeIndex) else present.index.to_numpy(np.float64)
        lines = axes.plot(x, present.to_numpy(), marker="o", markersize=3)
        axes.set(ylabel=label)
        if isinstance(grid, pd.DatetimeIndex):
            axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        if len(lines) == 1 and len(present) < len(table):
            _add_legend(axes, [axes.axhline(table.iloc[-1, 0], color=_GREY, linestyle=":")], ["when missing"])
    if len(lines) > 1:
        _add_legend(axes, lines, [name.removeprefix("proba_") for name in table])


def _truncate_labels(labels: Iterable[object], max_length: int = 22) -> list[str]:
    texts = map(escape_unprintable, labels)
    return [text if len(text) <= max_length else f"{text[: max_length - 1]}…" for text in texts]


def _add_legend(axes: Axes, lines: Sequence[Line2D], labels: Iterable[object]) -> None:
    axes.legend(lines, _truncate_labels(labels), fontsize=8)
