"""Voting and stacking models. Chunks and raw predictions are those of the members, concatenated in order."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dask_ensembles.features.binned_rows import LAYOUT_N_BINS
from dask_ensembles.features.schema import Schema
from dask_ensembles.model.composite_input import RawValueAggregator, adapt_composite_input, requires_raw_values
from dask_ensembles.model.encoding import EncodedRows
from dask_ensembles.model.ensemble import Aggregator, Chunk, Ensemble
from dask_ensembles.model.external import DECISION_FUNCTION, PREDICT_PROBA, ExternalAggregator, convert_to_votes

SOFT_VOTE, HARD_VOTE, STACK = "soft vote", "hard vote", "stack"  # aggregation types, as stored in files


class CompositeMember(NamedTuple):
    """One member of a composite model, without its trees."""

    name: str
    aggregator: Aggregator
    n_trees: int


@dataclass(frozen=True, eq=False)
class CompositeAggregator(RawValueAggregator):
    """An aggregator of several models that have the same bins and classes."""

    members: Sequence[CompositeMember] = ()

    @classmethod
    def build_ensemble(
        cls, schema: Schema, aggregation_type: str, ensembles: Mapping[str, Ensemble], **fields: object
    ) -> Ensemble:
        """Combine the named `ensembles` into one. `fields` are those that the subclass adds."""
        members = [CompositeMember(name, member.aggregator, member.n_trees) for name, member in ensembles.items()]
        chunks = [chunk for member in ensembles.values() for chunk in member.chunks]
        return Ensemble(cls.build_from_members(schema, aggregation_type, members, **fields), chunks)

    @classmethod
    def build_from_members(
        cls, schema: Schema, aggregation_type: str, members: Sequence[CompositeMember], **fields: Any
    ) -> Self:
        """Build the aggregator of `members`. `fields` are those that the subclass adds."""
        baseline = np.concatenate([member.aggregator.make_baseline_predictions(1)[:, 0] for member in members])
        return cls(schema, members[0].aggregator.classes, aggregation_type, baseline, members=members, **fields)

    @property
    def base_members(self) -> Sequence[CompositeMember]:
        """The members that predict from the features: all except a final estimator."""
        return self.members

    @property
    def needs_raw_values(self) -> bool:
        return any(requires_raw_values(member.aggregator) for member in self.base_members)

    @functools.cached_property
    def _tree_starts(self) -> list[int]:
        """The index of each member's first tree, followed by the total tree count."""
        return list(itertools.accumulate((member.n_trees for member in self.members), initial=0))

    @functools.cached_property
    def _output_slices(self) -> list[slice]:
        """Each member's range of outputs in the raw predictions."""
        sizes = (len(member.aggregator.make_baseline_predictions(0)) for member in self.members)
        return [slice(*bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]

    def add_chunk(self, chunk: Chunk, first_tree: int, rows: EncodedRows, raw_predictions: np.ndarray) -> None:
        for index, trees, first_member_tree in self._split_chunk(chunk, first_tree):
            aggregator, outputs = self.members[index].aggregator, raw_predictions[self._output_slices[index]]
            aggregator.add_chunk(trees, first_member_tree, adapt_composite_input(aggregator, rows), outputs)

    def iter_member_predictions(self, raw_predictions: np.ndarray) -> Iterator[tuple[CompositeMember, np.ndarray]]:
        """Yield each base member with its slice of `raw_predictions`."""
        for member, outputs in zip(self.base_members, self._output_slices, strict=False):
            yield member, raw_predictions[outputs]

    def split_members(self, chunks: Sequence[Chunk]) -> list[Ensemble]:
        """Return each member as an ensemble that shares its trees with `chunks`."""
        member_chunks, first_tree = [list[Chunk]() for _ in self.members], 0
        for chunk in chunks:
            for index, trees, _ in self._split_chunk(chunk, first_tree):
                member_chunks[index].append(trees)
            first_tree += chunk.n_trees
        return [Ensemble(member.aggregator, member_chunks[i]) for i, member in enumerate(self.members)]

    def _split_chunk(self, chunk: Chunk, first_tree: int) -> Iterator[tuple[int, Chunk, int]]:
        """Yield (member index, its trees in `chunk`, the first one's index in the member) for each member present."""
        start = 0
        while start < chunk.n_trees:
            index = bisect.bisect_right(self._tree_starts, first_tree + start) - 1
            stop = min(self._tree_starts[index + 1] - first_tree, chunk.n_trees)
            trees = chunk if stop - start == chunk.n_trees else chunk.slice_trees(start, stop)
            yield index, trees, first_tree + start - self._tree_starts[index]
            start = stop

    def compute_importances(self, chunks: Sequence[Chunk]) -> np.ndarray:
        raise AttributeError("a stack has no feature_importances_; use its members', or permutation importance")

    def validate_chunks(self, chunks: Sequence[Chunk]) -> None:
        if not self.is_consistent(sum(chunk.n_trees for chunk in chunks)):
            raise ValueError("its members do not match its bins, classes or tree count")
        for member in self.split_members(chunks):
            member.aggregator.validate_chunks(member.chunks)

    def is_consistent(self, n_trees: int) -> bool:
        schema = self.schema
        if not self.base_members or schema.target_encodings or any(feature.sparse for feature in schema.features):
            return False
        for _, aggregator, n_member_trees in self.members:
            layout = aggregator.schema.layout[: len(aggregator.schema.features), : LAYOUT_N_BINS + 1]
            has_same_bins = np.array_equal(layout, schema.layout[:, : LAYOUT_N_BINS + 1])
            if n_member_trees <= 0 or not has_same_bins or repr(aggregator.classes) != repr(self.classes):
                return False
        return n_trees == self._tree_starts[-1] and self.baseline.shape == (self._output_slices[-1].stop,)


@dataclass(frozen=True, eq=False)
class VotingAggregator(CompositeAggregator):
    """The weighted mean of the members' predictions, or for HARD_VOTE of their one-hot predicted classes."""

    weights: np.ndarray = field(default_factory=lambda: np.empty(0))  # (n_members,)

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        total = np.zeros(())
        for weight, (member, outputs) in zip(self.weights, self.iter_member_predictions(raw_predictions), strict=True):
            predicted = member.aggregator.transform_predictions(outputs, member.n_trees)
            total = total + weight * (convert_to_votes(predicted) if self.aggregation_type == HARD_VOTE else predicted)
        return np.asarray(total / self.weights.sum())

    def compute_importances(self, chunks: Sequence[Chunk]) -> np.ndarray:
        importances = [member.compute_feature_importances() for member in self.split_members(chunks)]
        return np.asarray(np.average(importances, 0, self.weights))

    def validate_chunks(self, chunks: Sequence[Chunk]) -> None:
        if self.weights.shape != (len(self.members),) or not 0 < self.weights.sum() < np.inf:
            raise ValueError(f"its weights {self.weights} are invalid for {len(self.members)} members")
        super().validate_chunks(chunks)


@dataclass(frozen=True, eq=False)
class BaseEstimatorsAggregator(CompositeAggregator):
    """The base estimators of a stack, whose predictions are the features of its final estimator."""

    methods: Sequence[str] = ()  # each base member's stack_method
    passthrough: bool = False

    @property
    def needs_raw_values(self) -> bool:
        return self.passthrough or super().needs_raw_values

    def build_meta_features(self, rows: EncodedRows, raw_predictions: np.ndarray) -> pa.Table:
        """Return the final estimator's input: the base members' predictions, then any passthrough columns."""
        columns, members = {}, self.iter_member_predictions(raw_predictions)
        for method, ((name, aggregator, n_trees), outputs) in zip(self.methods, members, strict=True):
            if method == DECISION_FUNCTION:
                predicted = aggregator.compute_decision_scores(outputs, n_trees)
            else:
                predicted = aggregator.transform_predictions(outputs, n_trees)
                if self.classes is not None and method != PREDICT_PROBA:
                    predicted = predicted.argmax(axis=1)
                elif self.classes is not None and len(self.classes) == 2:
                    predicted = predicted[:, 1:]  # the first probability is redundant
            for index, column in enumerate(predicted.reshape(rows.n_rows, -1).T):
                columns[f"{name}__{index}"] = column.astype(np.float64)
        if self.passthrough and rows.values is not None:
            return pa.table([*columns.values(), *rows.values.columns], [*columns, *rows.values.column_names])
        return pa.table(columns)

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        raise TypeError("base estimators have no combined prediction; use build_meta_features")


class StackingAggregator(BaseEstimatorsAggregator):
    """A stack. Its last member is the final estimator, whose chunk runs once the other predictions are complete."""

    @property
    def base_members(self) -> Sequence[CompositeMember]:
        return self.members[:-1]

    def add_chunk(self, chunk: Chunk, first_tree: int, rows: EncodedRows, raw_predictions: np.ndarray) -> None:
        if first_tree == self._tree_starts[-2]:
            rows = rows._replace(values=self.build_meta_features(rows, raw_predictions))
        super().add_chunk(chunk, first_tree, rows, raw_predictions)

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        return self.members[-1].aggregator.transform_predictions(raw_predictions[self._output_slices[-1]], 1)

    def validate_chunks(self, chunks: Sequence[Chunk]) -> None:
        super().validate_chunks(chunks)
        _, final, n_trees = self.members[-1]
        if not isinstance(final, ExternalAggregator) or n_trees != 1 or len(self.methods) != len(self.base_members):
            raise ValueError("its final estimator does not match its base estimators")
