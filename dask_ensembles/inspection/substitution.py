"""Predict for rows in which some columns are substituted with values from a table of replacement rows."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dask_ensembles.dataset.partitions import Batch, Partition
from dask_ensembles.dataset.targets import TargetReader
from dask_ensembles.features.binned_rows import LAYOUT_MASK, LAYOUT_SHIFT, LAYOUT_WORD, BinnedRows
from dask_ensembles.inspection.context import PredictionContext
from dask_ensembles.io.fragments import compute_batch_rows
from dask_ensembles.model.prediction.predictor import Predictor
from dask_ensembles.model.traversal import add_tree_predictions
from dask_ensembles.model.trees import SPLIT_FEATURE, Trees
from dask_ensembles.runtime.base import TaskContext


@dataclass(frozen=True)
class ColumnSubstitution:
    """What a job needs to substitute columns: bins for an additive model, and raw values for any other."""

    predictor: Predictor
    target_reader: TargetReader
    column_names: Sequence[str]  # the data's names for the schema's columns
    used_features: np.ndarray | None  # the features that an additive model depends on; None for any other model

    @classmethod
    def build_from_context(cls, context: PredictionContext) -> ColumnSubstitution:
        """Return the substitution for the model and the dataset of `context`."""
        ensemble, used_features = context.ensemble, None
        if ensemble.aggregator.is_additive:
            sources = [np.array(encoding.sources) for encoding in ensemble.aggregator.schema.target_encodings]
            split_features = [np.unique(chunk.splits[:, SPLIT_FEATURE]) for chunk in ensemble.tree_chunks]
            used_features = np.unique(np.concatenate([*sources, *split_features]))
        return cls(context.predictor, context.target_reader, context.dataset.columns, used_features)

    @property
    def used_columns(self) -> set[int]:
        """The indices of the columns that can affect a prediction."""
        schema = self.predictor.aggregator.schema
        if self.used_features is None:
            return set(range(len(schema.columns)))
        return {column for feature in self.used_features for column in schema.sources[feature]}

    def iter_batches(
        self, partition: Partition, context: TaskContext, replacements: pa.Table
    ) -> Iterator[SubstitutionBatch]:
        """Yield each batch of `partition`, ready to take values from `replacements`."""
        predictor, encoder = self.predictor, self.predictor.encoder
        columns = list(dict.fromkeys([*encoder.columns, *self.target_reader.columns]))
        arrays = {name: replacements[name].combine_chunks() for name in replacements.column_names}
        if self.used_features is None:
            for batch in partition.read_batches(context, columns):
                yield _ValueSubstitutionBatch(predictor, context, batch, arrays, self.column_names)
            return
        binned = encoder.bin_mapper(Batch(arrays, len(replacements), 0, [(0, "the data")]))
        packed_bins, _ = binned.densify_features(predictor.aggregator.schema.layout, self.used_features)
        for batch in partition.read_batches(context, columns, compute_batch_rows(len(packed_bins))):
            yield _BinSubstitutionBatch(predictor, context, batch, packed_bins, self.used_features)


class SubstitutionBatch(ABC):
    """A batch, its encoded `rows`, and its `raw_predictions` without any substitution."""

    def __init__(self, predictor: Predictor, context: TaskContext, batch: Batch) -> None:
        self.batch, self.rows = batch, predictor.encoder(batch)
        self._predictor, self._context = predictor, context
        self.raw_predictions = predictor.predict_rows(self.rows, context)

    @abstractmethod
    def predict_substituted(self, columns: Sequence[int], indices: np.ndarray) -> np.ndarray:
        """Return the raw predictions when row `i` takes the schema's `columns` from replacement row `indices[i]`."""


class _ValueSubstitutionBatch(SubstitutionBatch):
    """A batch that is encoded again for each substitution, which suits any model."""

    def __init__(
        self,
        predictor: Predictor,
        context: TaskContext,
        batch: Batch,
        replacements: dict[str, pa.Array],
        column_names: Sequence[str],
    ) -> None:
        super().__init__(predictor, context, batch)
        self._original = {name: batch.columns[name] for name in predictor.encoder.columns if name in batch.columns}
        self._replacements, self._column_names = replacements, column_names

    def predict_substituted(self, columns: Sequence[int], indices: np.ndarray) -> np.ndarray:
        self._context.store.raise_if_closed()
        names = [self._column_names[column] for column in columns]
        arrays = self._original | {name: self._replacements[name].take(indices) for name in names}
        return self._predictor.predict_batch(dataclasses.replace(self.batch, columns=arrays), self._context)


class _BinSubstitutionBatch(SubstitutionBatch):
    """A batch that is binned once. Each substitution overwrites its packed bins, and then restores them."""

    def __init__(
        self, predictor: Predictor, context: TaskContext, batch: Batch, replacements: np.ndarray, features: np.ndarray
    ) -> None:
        super().__init__(predictor, context, batch)
        self._schema = schema = predictor.aggregator.schema
        self._original, self._layout = self.rows.bins.densify_features(schema.layout, features)
        self._packed_bins, self._replacements = self._original.copy(), replacements
        self._used_features = set(features.tolist())
        self._features_by_column: dict[int, list[int]] = {}
        for feature in features[features < len(schema.features)].tolist():
            self._features_by_column.setdefault(schema.features[feature].column, []).append(feature)

    def predict_substituted(self, columns: Sequence[int], indices: np.ndarray) -> np.ndarray:
        self._context.store.raise_if_closed()
        features = [feature for column in columns for feature in self._features_by_column.get(column, [])]
        if not features:
            return self.raw_predictions
        for feature in features:
            word, shift = self._layout[feature, [LAYOUT_WORD, LAYOUT_SHIFT]].tolist()
            self._write_bins(feature, self._replacements[word].take(indices) >> shift)
        changed, first_derived = list(features), len(self._schema.features)
        for encoding in self._schema.target_encodings:
            if not set(features).isdisjoint(encoding.sources):
                bins = encoding.bins[:, encoding.find_key_indices(self._packed_bins, self._layout)]
                for derived in self._used_features.intersection(range(first_derived, first_derived + len(bins))):
                    self._write_bins(derived, bins[derived - first_derived].astype(np.uint32))
                    changed.append(derived)
            first_derived += len(encoding.bins)
        raw_predictions = self._predictor.aggregator.initialize_predictions(self.rows)
        for chunk in self._predictor.iter_chunks(self._context):
            assert isinstance(chunk, Trees)
            add_tree_predictions(chunk, self._layout, BinnedRows(self._packed_bins), raw_predictions)
        for word in set(self._layout[changed, LAYOUT_WORD].tolist()):
            self._packed_bins[word] = self._original[word]
        return raw_predictions

    def _write_bins(self, feature: int, bins: np.ndarray) -> None:
        """Overwrite the bit field of `feature` in the packed words with `bins`."""
        word, shift, mask = self._layout[feature, [LAYOUT_WORD, LAYOUT_SHIFT, LAYOUT_MASK]].tolist()
        self._packed_bins[word] ^= (self._packed_bins[word] ^ bins << shift) & mask << shift
