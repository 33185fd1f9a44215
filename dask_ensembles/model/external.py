"""External members: estimators, usually scikit-learn's, that are fitted in one task and predict from raw values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import sklearn

from dask_ensembles.errors import InputError
from dask_ensembles.features.schema import Schema
from dask_ensembles.io.memory import wrap_table
from dask_ensembles.model.aggregators import normalize_probabilities
from dask_ensembles.model.composite_input import RawValueAggregator, call_with_config
from dask_ensembles.model.encoding import EncodedRows, MemoryTable
from dask_ensembles.model.ensemble import Chunk, Ensemble
from dask_ensembles.model.trees import TreeChunkBuilder

if TYPE_CHECKING:
    import pandas as pd

EXTERNAL = "foreign"  # the aggregation type, as stored in files
PREDICT, PREDICT_PROBA, DECISION_FUNCTION = "predict", "predict_proba", "decision_function"


@dataclass(frozen=True, eq=False)
class ExternalAggregator(RawValueAggregator):
    """The mean of the external members' outputs. A classifier's raw predictions have one output per class."""

    method: str = PREDICT
    transform_output: str = "default"  # scikit-learn's setting during the fit, on which a pipeline's steps depend

    @classmethod
    def build_from_schema(cls, schema: Schema, classes: np.ndarray | None, method: str) -> Self:
        """Build an aggregator that calls `method` on each member, under the current `transform_output`."""
        baseline = np.zeros(1 if classes is None else len(classes))
        return cls(schema, classes, EXTERNAL, baseline, {}, method, sklearn.get_config()["transform_output"])

    def add_chunk(self, chunk: Chunk, first_tree: int, rows: EncodedRows, raw_predictions: np.ndarray) -> None:
        assert isinstance(chunk, ExternalMember)
        config = dict(rows.sklearn_config or {})
        if self.transform_output != "default":
            config["transform_output"] = self.transform_output
        # The dummy estimator for a sample of one class has no decision_function, and needs none.
        is_constant = chunk.class_indices is not None and len(chunk.class_indices) == 1
        method = PREDICT if is_constant else self.method
        output, classes = call_with_config(config, chunk.call_method, method, rows.values, self.schema.has_column_names)
        if self.classes is None:
            raw_predictions[0] += output.reshape(-1)
        elif self.method == DECISION_FUNCTION:
            scores = np.ones(rows.n_rows) if is_constant else output.astype(np.float64)
            indices = np.asarray(classes, np.int64)
            if scores.size != rows.n_rows * (1 if len(indices) == 2 else len(indices)):
                raise InputError(
                    f"{type(chunk.model).__name__}.decision_function does not give one score per class; "
                    "choose another stack_method"
                )
            raw_predictions += _expand_scores(scores.reshape(rows.n_rows, -1).T, indices, len(raw_predictions))
        elif method == PREDICT:
            raw_predictions[output.astype(np.int64), np.arange(len(output))] += 1
        else:
            raw_predictions[np.asarray(classes, np.int64)] += output.T

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        if self.method == DECISION_FUNCTION:
            return convert_to_votes(raw_predictions.T)
        means = raw_predictions / n_trees
        return np.ascontiguousarray(means[0] if self.classes is None else means.T)

    def compute_decision_scores(self, raw_predictions: np.ndarray, n_trees: int) -> np.ndarray:
        scores = raw_predictions[1:] if len(raw_predictions) == 2 else raw_predictions
        return np.asarray(super().compute_decision_scores(scores, n_trees) / n_trees)

    def compute_importances(self, chunks: Sequence[Chunk]) -> np.ndarray:
        raise AttributeError("feature_importances_ needs members made of our own trees; use permutation importance")

    def validate_chunks(self, chunks: Sequence[Chunk]) -> None:
        n_outputs = 1 if self.classes is None else len(self.classes)
        if self.baseline.shape != (n_outputs,) or self.method not in (PREDICT, PREDICT_PROBA, DECISION_FUNCTION):
            raise ValueError(f"its baseline shape {self.baseline.shape} or its method {self.method!r} is invalid")
        for chunk in chunks:
            if not isinstance(chunk, ExternalMember):
                raise ValueError("it has trees where an external member is expected")
            if chunk.class_indices is not None and not np.isin(chunk.class_indices, range(n_outputs)).all():
                raise ValueError("a member has a class index that is out of range")


@dataclass(frozen=True, eq=False)
class ExternalMember:
    """A chunk that holds one fitted estimator, whose labels are class indices."""

    model: object  # a third-party estimator, a LinearModel, or the Ensemble of one of this package's estimators
    features: np.ndarray  # the indices of the features that it was fitted on
    n_bytes: int
    # If its sample lacked a class: the ensemble's index of each class that the member knows as 0, 1, 2...
    class_indices: np.ndarray | None = None
    n_trees = 1

    def slice_trees(self, start: int, stop: int) -> Self:
        return self

    def call_method(self, method: str, values: pa.Table, has_names: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the output of the model's `method` on `values`, and the indices of its training classes."""
        values = values.select(self.features.tolist())
        X = convert_to_estimator_input(values, has_names)
        if isinstance(self.model, Ensemble):
            output, classes = _predict_ensemble(self.model, method, X), self.model.aggregator.classes
        else:
            with translate_estimator_errors(self.model, values):
                output, classes = np.asarray(getattr(self.model, method)(X)), getattr(self.model, "classes_", None)
        if (indices := self.class_indices) is None:
            return output, classes
        return indices[output.astype(np.int64)] if method == PREDICT else output, indices


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A linear or logistic regression as arrays, which a model file stores without skops."""

    coef_: np.ndarray  # (n_outputs, n_features)
    intercept_: np.ndarray
    classes_: np.ndarray | None

    def predict(self, X: np.ndarray | pd.DataFrame) -> np.ndarray:
        if self.classes_ is None:
            return self._compute_scores(X)[:, 0]
        return np.asarray(self.classes_[self.predict_proba(X).argmax(axis=1)])

    def predict_proba(self, X: np.ndarray | pd.DataFrame) -> np.ndarray:
        scores = self._compute_scores(X)
        scores = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
        return normalize_probabilities(np.exp(scores - scores.max(axis=1, keepdims=True)).T)

    def _compute_scores(self, X: np.ndarray | pd.DataFrame) -> np.ndarray:
        if not np.isfinite(X := np.asarray(X, np.float64)).all():
            raise ValueError("its input has NaN or infinite values")
        # Column by column, because the rounding of a matrix product depends on how the rows are batched.
        terms = (column[:, None] * coef for column, coef in zip(X.T, self.coef_.T, strict=True))
        return np.asarray(sum(terms, self.intercept_))


class ExternalChunkBuilder(TreeChunkBuilder):
    """A chunk builder that never concatenates, so that each `ExternalMember` stays a separate chunk."""

    def append(self, chunk: Any) -> None:
        self._free_bytes = -1
        super().append(chunk)


def convert_to_estimator_input(values: pa.Table, has_names: bool) -> np.ndarray | pd.DataFrame:
    """Return `values` as a data frame if the training data had column names, and otherwise as a matrix."""
    if not has_names and all(pa.types.is_float64(dtype) for dtype in values.schema.types):
        return np.column_stack([column.to_numpy() for column in values.columns])
    frame: pd.DataFrame = values.to_pandas(use_threads=False)
    return frame if has_names else frame.to_numpy(object)


@contextmanager
def translate_estimator_errors(model: object, values: pa.Table) -> Iterator[None]:
    """Raise an estimator's ValueError or TypeError as InputError, naming a column that may need preprocessing."""
    try:
        yield
    except (ValueError, TypeError) as error:
        message = f"{type(model).__name__} failed: {str(error).rstrip('.')}."
        for name, column in zip(values.column_names, values.columns, strict=True):
            if not pa.types.is_float64(column.type) or np.isnan(column.to_numpy()).any():
                message += f" It receives the original values, with any text, times and NaN (as in {name!r});"
                message += " use a Pipeline to preprocess them."
                break
        raise InputError(message) from error


def convert_to_votes(scores: np.ndarray) -> np.ndarray:
    """Return the one-hot encoding of each row's highest-scoring class. `scores` has shape (n_rows, n_classes)."""
    return np.asarray(scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1]), np.float64)


def _predict_ensemble(ensemble: Ensemble, method: str, X: np.ndarray | pd.DataFrame) -> np.ndarray:
    aggregator = ensemble.aggregator
    batches = MemoryTable(wrap_table(X), {}).encode_rows(aggregator.build_encoder(aggregator.schema.columns, {}))
    raw_predictions = np.hstack([aggregator.predict_raw(ensemble.chunks, rows) for rows in batches])
    output = aggregator.transform_predictions(raw_predictions, ensemble.n_trees)
    return aggregator.classes[output.argmax(axis=1)] if method == PREDICT and aggregator.classes is not None else output


def _expand_scores(scores: np.ndarray, class_indices: np.ndarray, n_classes: int) -> np.ndarray:
    """Return decision scores of shape (n_classes, n_rows) from those for `class_indices`.

    A class that the member did not see gets the row's minimum score, and at most the negative margin, -1. For two
    classes, only the second has a score.
    """
    if len(class_indices) == 2:
        scores = np.vstack([-scores, scores])
    expanded = np.tile(scores.min(axis=0, initial=-1.0), (n_classes, 1))
    expanded[class_indices] = scores
    if n_classes == 2:
        expanded[0] = 0
    return expanded
