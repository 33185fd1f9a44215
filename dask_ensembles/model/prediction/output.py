"""Convert raw predictions, of shape (n_outputs, n_rows), to the arrays and frames that prediction methods return."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionArray, ExtensionDtype

from dask_ensembles.errors import InputError
from dask_ensembles.io.arrow_types import convert_labels_to_arrow, is_pandas_extension
from dask_ensembles.model.composite import SOFT_VOTE, CompositeAggregator, CompositeMember, VotingAggregator
from dask_ensembles.model.ensemble import Aggregator, Ensemble

# Output types, and the methods that request them.
LABELS = "labels"  # predict
PROBABILITIES = "probabilities"  # predict_proba
SCORES = "scores"  # decision_function
LABELS_AND_PROBABILITIES = "labels and probabilities"  # predict_frame
ANOMALY_SCORES = "anomaly scores"  # score_samples

type OutputColumns = dict[str, np.ndarray | ExtensionArray]


@dataclass(frozen=True)
class OutputFormatter:
    """A converter from raw predictions to one output type."""

    aggregator: Aggregator
    n_trees: int
    output_type: str

    def format_array(self, raw_predictions: np.ndarray) -> np.ndarray:
        """Return the output as an array whose first axis is the rows."""
        if self.output_type == SCORES:
            return self.aggregator.compute_decision_scores(raw_predictions, self.n_trees)
        predictions = self.aggregator.transform_predictions(raw_predictions, self.n_trees)
        if self.output_type == PROBABILITIES or self.aggregator.classes is None:
            return predictions
        return self.aggregator.classes.take(predictions.argmax(axis=1))

    def format_columns(self, raw_predictions: np.ndarray) -> OutputColumns:
        """Return the output as the columns of a frame, by name."""
        classes = self.aggregator.classes
        if self.output_type == LABELS_AND_PROBABILITIES:
            columns = self._replace_type(LABELS).format_columns(raw_predictions)
            if classes is not None:
                columns |= self._replace_type(PROBABILITIES).format_columns(raw_predictions)
            return columns
        array = self.format_array(raw_predictions)
        if classes is not None and array.ndim == 2:
            prefix = "proba" if self.output_type == PROBABILITIES else "score"
            return {f"{prefix}_{label}": column for label, column in zip(classes.tolist(), array.T, strict=True)}
        if classes is not None and array.dtype == object:  # Dask would convert objects to strings
            if isinstance(classes[0], str):
                return {"prediction": pd.array(array, "string")}
            dtype = convert_labels_to_arrow(classes).type
            if is_pandas_extension(dtype):
                return {"prediction": pd.array(array, dtype.to_pandas_dtype())}
            return {"prediction": pd.arrays.ArrowExtensionArray(pa.array(array, dtype))}
        return {"score" if self.output_type == SCORES else "prediction": array}

    def format_frame(self, kept: pd.DataFrame, raw_predictions: np.ndarray) -> pd.DataFrame | pd.Series:
        """Return the `kept` columns followed by the output, as `join_frames` does."""
        columns = self.format_columns(raw_predictions)
        if conflicts := [name for name in columns if name in kept.columns]:
            raise InputError(f"keep includes {conflicts[0]!r}, which is also the name of an output column")
        return self.join_frames(kept, pd.DataFrame(columns, kept.index))

    def join_frames(self, *frames: pd.DataFrame) -> pd.DataFrame | pd.Series:
        """Concatenate the columns of `frames`. A single column becomes a Series, except for `predict_frame`."""
        frame = pd.concat(frames, axis=1)
        return frame.iloc[:, 0] if frame.shape[1] == 1 and self.output_type != LABELS_AND_PROBABILITIES else frame

    def _replace_type(self, output_type: str) -> OutputFormatter:
        return dataclasses.replace(self, output_type=output_type)


@dataclass(frozen=True)
class IsolationOutputFormatter(OutputFormatter):
    """The output of an isolation forest, whose labels are -1 for outliers and 1 for inliers."""

    def format_array(self, raw_predictions: np.ndarray) -> np.ndarray:
        if self.output_type == ANOMALY_SCORES:
            return self.aggregator.transform_predictions(raw_predictions, self.n_trees)
        scores = self.aggregator.compute_decision_scores(raw_predictions, self.n_trees)
        return scores if self.output_type == SCORES else np.where(scores < 0, -1, 1)

    def format_columns(self, raw_predictions: np.ndarray) -> OutputColumns:
        if self.output_type == LABELS_AND_PROBABILITIES:
            labels = self._replace_type(LABELS).format_columns(raw_predictions)
            return labels | self._replace_type(SCORES).format_columns(raw_predictions)
        return {"prediction" if self.output_type == LABELS else "score": self.format_array(raw_predictions)}


@dataclass(frozen=True)
class MemberOutputFormatter(OutputFormatter):
    """The output of each member of a composite model, instead of their aggregate."""

    aggregator: CompositeAggregator

    def format_array(self, raw_predictions: np.ndarray) -> np.ndarray:
        """Return shape (n_rows, n_members), or (n_rows, n_members, n_classes) for probabilities."""
        arrays = [
            OutputFormatter(aggregator, n_trees, self.output_type).format_array(raw)
            for (_, aggregator, n_trees), raw in self.aggregator.iter_member_predictions(raw_predictions)
        ]
        return np.stack(arrays, axis=1)

    def format_columns(self, raw_predictions: np.ndarray) -> OutputColumns:
        return {
            name if self.output_type == LABELS else f"{name}_{suffix}": column
            for (name, aggregator, n_trees), raw in self.aggregator.iter_member_predictions(raw_predictions)
            for suffix, column in OutputFormatter(aggregator, n_trees, self.output_type).format_columns(raw).items()
        }


def build_member_ensemble(ensemble: Ensemble, output_type: str) -> tuple[Ensemble, MemberOutputFormatter]:
    """Return a composite ensemble and the formatter of its members' outputs. A forest's members are its trees."""
    if not isinstance(aggregator := ensemble.aggregator, CompositeAggregator):
        members = [CompositeMember(f"member_{index}", aggregator, 1) for index in range(ensemble.n_trees)]
        aggregator = VotingAggregator.build_from_members(
            aggregator.schema, SOFT_VOTE, members, weights=np.ones(len(members))
        )
    return Ensemble(aggregator, ensemble.chunks), MemberOutputFormatter(aggregator, ensemble.n_trees, output_type)


def convert_to_pandas(table: pa.Table) -> pd.DataFrame:
    """Convert `table` to dtypes that do not depend on whether it has nulls, so that large integers stay exact."""

    def get_nullable_dtype(dtype: pa.DataType) -> ExtensionDtype | None:
        if pa.types.is_integer(dtype):
            return pd.api.types.pandas_dtype(str(dtype).capitalize().replace("Ui", "UI"))
        if pa.types.is_string(dtype) or pa.types.is_large_string(dtype):
            return pd.StringDtype()
        is_native = pa.types.is_floating(dtype) or pa.types.is_timestamp(dtype) or is_pandas_extension(dtype)
        return None if is_native else pd.ArrowDtype(dtype)

    return table.to_pandas(types_mapper=get_nullable_dtype)
