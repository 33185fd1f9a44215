"""A fitted ensemble: chunks of trees, and the aggregator that combines their outputs into predictions.

Raw predictions are float64 arrays of shape (n_outputs, n_rows): the scores before the inverse link function.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, Self

import numpy as np

from dask_ensembles.dataset.targets import count_outputs
from dask_ensembles.features.bin_mapper import BinMapper
from dask_ensembles.features.schema import Schema
from dask_ensembles.model.encoding import EncodedRows, Encoder
from dask_ensembles.model.traversal import add_tree_predictions
from dask_ensembles.model.trees import SPLIT_FEATURE, Trees

SUM, EXP, LOG_ODDS, MEAN = "sum", "exp", "log odds", "mean"  # the additive aggregation types, as stored in files


class Chunk(Protocol):
    """Consecutive members of an ensemble: `Trees`, or one `ExternalMember`, which counts as one tree."""

    @property
    def n_trees(self) -> int: ...

    @property
    def n_bytes(self) -> int: ...

    def slice_trees(self, start: int, stop: int, /) -> Self: ...


@dataclass(frozen=True, eq=False)
class Aggregator(ABC):
    """Everything in a model except its trees, with one subclass for each way to combine them.

    A prediction is `transform_predictions(predict_raw(chunks, encoder(batch)), n_trees)`. The default methods add up
    the leaf values of `Trees`, one tree per round.
    """

    schema: Schema
    classes: np.ndarray | None  # None for regression
    aggregation_type: str  # identifies the subclass in a model file
    baseline: np.ndarray  # (n_outputs,), the initial raw prediction
    offsets: Mapping[str, str | None] = field(default_factory=dict)  # each required offset, and its column if known

    is_additive: ClassVar[bool] = False  # whether a prediction is the inverse `link` of a sum or mean of trees
    is_average: ClassVar[bool] = False  # whether an additive model divides raw predictions by the tree count
    link: ClassVar[str | None] = None  # "identity", "log" or "logit"; None unless additive

    @property
    def trees_per_round(self) -> int:
        return 1

    @property
    def leaf_width(self) -> int:
        """The number of values in each leaf."""
        return len(self.baseline) // self.trees_per_round

    def build_encoder(self, columns: Sequence[str], auxiliary_columns: Mapping[str, str | float]) -> Encoder:
        """Build an encoder for data whose names for the schema's columns are `columns`."""
        return Encoder(BinMapper(self.schema, columns), auxiliary_columns, len(self.baseline))

    def predict_raw(self, chunks: Iterable[Chunk], rows: EncodedRows) -> np.ndarray:
        """Return the raw predictions of all `chunks`, including the baseline and offsets."""
        raw_predictions, first_tree = self.initialize_predictions(rows), 0
        for chunk in chunks:
            self.add_chunk(chunk, first_tree, rows, raw_predictions)
            first_tree += chunk.n_trees
        return raw_predictions

    def initialize_predictions(self, rows: EncodedRows) -> np.ndarray:
        """Return the raw predictions before the first tree: the baseline plus any offsets."""
        if rows.offsets is None:
            return self.make_baseline_predictions(rows.n_rows)
        return np.asarray(self.baseline[:, None] + rows.offsets)

    def make_baseline_predictions(self, n_rows: int) -> np.ndarray:
        """Return raw predictions that equal the baseline in every row."""
        return np.repeat(self.baseline[:, None], n_rows, axis=1)

    def add_chunk(self, chunk: Chunk, first_tree: int, rows: EncodedRows, raw_predictions: np.ndarray) -> None:
        """Add the output of `chunk`, which starts at tree index `first_tree`, to `raw_predictions` in place."""
        assert isinstance(chunk, Trees)
        add_tree_predictions(chunk, self.schema.layout, rows.bins, raw_predictions)

    @abstractmethod
    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        """Return probabilities (n_rows, n_classes) or values (n_rows,). `n_trees` may be a count for each row."""

    def compute_decision_scores(self, raw_predictions: np.ndarray, n_trees: int) -> np.ndarray:
        """Return the output of `decision_function`, of shape (n_rows,) or (n_rows, n_classes)."""
        return (raw_predictions[0] if len(raw_predictions) == 1 else raw_predictions.T).copy()

    def compute_importances(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """Return each column's fraction of the split gain. In an average, every tree has equal weight."""
        totals = np.zeros(len(self.schema.layout))
        for trees in Ensemble(self, list(chunks)).iter_rounds():
            assert isinstance(trees, Trees)
            gains = np.bincount(trees.splits[:, SPLIT_FEATURE], trees.gains, len(totals))
            totals += gains / gains.sum() if self.is_average and gains.any() else gains
        return self.schema.sum_by_column(totals / totals.sum() if totals.any() else totals)

    def validate_chunks(self, chunks: Sequence[Chunk]) -> None:
        """Raise ValueError unless the kernels can safely predict with `chunks`."""
        if not self.baseline.size or not self.is_consistent(sum(chunk.n_trees for chunk in chunks)):
            raise ValueError(f"its baseline of shape {self.baseline.shape} does not match its classes and aggregation")
        for chunk in chunks:
            if not isinstance(chunk, Trees):
                raise ValueError(f"the aggregation {self.aggregation_type!r} cannot have external members")
            chunk.validate_structure(self.schema.layout, self.leaf_width)
            if chunk.n_trees % self.trees_per_round:
                raise ValueError(f"n_trees={chunk.n_trees} is not a multiple of trees_per_round={self.trees_per_round}")

    def is_consistent(self, n_trees: int) -> bool:
        """Return whether the fields agree with each other and with a model of `n_trees` trees."""
        return self.baseline.shape == (count_outputs(self.classes),)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """An aggregator and its members. Each chunk holds complete rounds."""

    aggregator: Aggregator
    chunks: Sequence[Chunk]

    @property
    def tree_chunks(self) -> list[Trees]:
        """The chunks that are `Trees`: all of them, unless the model has external members."""
        return [chunk for chunk in self.chunks if isinstance(chunk, Trees)]

    @property
    def n_trees(self) -> int:
        return sum(chunk.n_trees for chunk in self.chunks)

    @property
    def trees_per_round(self) -> int:
        return self.aggregator.trees_per_round

    @property
    def n_rounds(self) -> int:
        return self.n_trees // self.trees_per_round

    def iter_rounds(self) -> Iterator[Chunk]:
        """Yield one chunk for each round."""
        step = self.trees_per_round
        return (chunk.slice_trees(i, i + step) for chunk in self.chunks for i in range(0, chunk.n_trees, step))

    def compute_digest(self) -> str:
        """Return a string that identifies the baseline and the trees, however they are chunked."""
        digest = hashlib.sha256(self.aggregator.baseline.tobytes())
        for trees in self.iter_rounds():
            digest.update(trees.splits.tobytes() + trees.values.tobytes() if isinstance(trees, Trees) else b"")
        return f"{self.n_rounds} rounds, {digest.hexdigest()[:16]}"

    def compute_feature_importances(self) -> np.ndarray:
        """Return `feature_importances_`, or raise AttributeError if the model has none."""
        return self.aggregator.compute_importances(self.chunks)
