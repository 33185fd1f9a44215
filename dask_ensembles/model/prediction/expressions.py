"""Dask expressions of lazy predictions. Dask pairs a result with its input by position only if it is blockwise."""

import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import ClassVar, cast

import pandas as pd
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._concat import Concat
from dask.dataframe.dask_expr._expr import Blockwise, Expr, MaybeAlignPartitions, PartitionsFiltered, _DelayedExpr
from dask.dataframe.dask_expr.io import BlockwiseIO, ReadParquet
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from dask_ensembles.errors import InputError
from dask_ensembles.model.prediction.task_graph import ModelGraph

_ALIGNMENT_ADVICE = (
    "Dask cannot pair the predictions with the frame's rows. Pass the Dask frame instead of the path, as in "
    "frame['p'] = model.predict(frame), or merge on a column that you name in keep="
)


type Dependents = Mapping[str, Sequence[weakref.ref[Expr]]]


class ModelExpression(Expr):
    """The tasks that bring a model to the workers. `graph` is a `GraphLiteral` of a `ModelGraph`."""

    _parameters: ClassVar[list[str]] = ["graph"]
    _meta = None  # as a scalar, it is broadcast and does not affect co-alignment

    def _divisions(self) -> tuple[None, None]:
        return None, None

    def _layer(self) -> dict[Key, Task | DataNode]:
        return _get_graph(self).layer


class FilterBarrier(_DelayedExpr):
    """A dependency that stops Dask from pushing a mask of predictions below earlier filters and merges.

    The model may reject the rows that those drop. Dask moves a predicate only if nothing outside of it depends on
    its nodes, and counts a delayed node as outside.
    """

    _parameters: ClassVar[list[str]] = ["model"]
    _meta = None

    @property
    def _name(self) -> str:
        return f"barrier-{self.model._name}"

    def __str__(self) -> str:
        return self._name

    def _layer(self) -> dict[Key, Task]:
        return {}


class PredictFrame(Blockwise):
    """Predictions for each partition of `frame`."""

    _parameters: ClassVar[list[str]] = ["frame", "model", "function", "meta", "filter_barrier"]

    @cached_property
    def _meta(self) -> pd.DataFrame | pd.Series:
        return self.operand("meta").value

    @cached_property
    def _is_wider_than_input(self) -> bool:
        return len(self.columns) > len(self.frame.columns)

    @property
    def _projection_columns(self) -> list[Hashable]:
        # The default is the output's columns. The optimizer would then read the source twice, partitioned differently.
        return list(self.frame.columns)

    def _task(self, name: Key, index: int) -> Task:
        graph, partition = _get_graph(self.model), TaskRef((self.frame._name, index))
        return graph.build_task(name, self.function, partition, is_queued=self._is_wider_than_input)


class PredictFiles(PartitionsFiltered, BlockwiseIO):
    """Predictions for each of `file_partitions`, a `GraphLiteral`. `row_divisions` is None for a stored index."""

    _parameters: ClassVar[list[str]] = [
        "file_partitions",
        "model",
        "function",
        "meta",
        "row_divisions",
        "is_checked",
        "_partitions",
    ]
    _defaults: ClassVar[dict[str, bool | None]] = {"is_checked": False, "_partitions": None}

    @cached_property
    def _meta(self) -> pd.DataFrame | pd.Series:
        return self.operand("meta").value

    def _divisions(self) -> tuple[int | None, ...]:
        return self.row_divisions or (None,) * (len(self.file_partitions.value) + 1)

    def _filtered_task(self, name: Key, index: int) -> Task:
        graph, partition = _get_graph(self.model), self.file_partitions.value[index]
        return graph.build_task(name, self.function, partition, is_queued=True)

    def _simplify_up(self, parent: Expr, dependents: Dependents) -> Expr | None:
        """Reject an alignment by index with a Dask frame of Parquet files if the index does not identify the rows."""
        if self.is_checked or not (frames := list(_find_aligned_frames(self, dependents))):
            return None
        if self.row_divisions is None:
            predictions = new_collection(self.substitute_parameters({"is_checked": True}))
            max_count = predictions.index.to_series().value_counts(dropna=False, split_out=True).max()
            checked = predictions.map_partitions(_check_unique_index, max_count, meta=self._meta)
            return cast(Expr, parent.substitute(self, checked.expr))
        if any(frame._meta.index.name is None for frame in frames):
            raise InputError(
                "predictions for a path are indexed by row number, but the index of dd.read_parquet restarts in each "
                f"partition, so {_ALIGNMENT_ADVICE}"
            )
        return None


def _get_graph(model: ModelExpression) -> ModelGraph:
    return cast(ModelGraph, model.operand("graph").value)


def _find_aligned_frames(predictions: Expr, dependents: Dependents) -> Iterator[Expr]:
    """Yield the frames from `dd.read_parquet`, with unknown divisions, that are aligned with `predictions` by index."""
    stack, visited = [predictions], {predictions._name}
    while stack:
        for reference in dependents.get(stack.pop()._name, ()):
            if (dependent := reference()) is None or dependent._name in visited:
                continue
            visited.add(dependent._name)
            if isinstance(dependent, Blockwise):
                stack.append(dependent)
            elif isinstance(dependent, MaybeAlignPartitions) or (isinstance(dependent, Concat) and dependent.axis == 1):
                yield from (frame for frame in dependent.dependencies() if _has_unknown_parquet_index(frame))


def _has_unknown_parquet_index(frame: Expr) -> bool:
    sources = frame.find_operations(ReadParquet)
    return frame.ndim > 0 and not frame.known_divisions and any(source.npartitions > 1 for source in sources)


def _check_unique_index[T](partition: T, max_count: int) -> T:
    if max_count > 1:
        raise InputError(f"the index that the files store has duplicate values, so {_ALIGNMENT_ADVICE}")
    return partition
