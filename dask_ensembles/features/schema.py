"""The fitted mapping from columns to features, and from values to bins.

Bin 0 is for missing values. A number's bin is 1 plus the count of edges below it. A category's bin is 1 plus its index
in the feature's categories; an unseen category is missing.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
import pyarrow as pa

from dask_ensembles.dataset.dataset import ColumnMetadata, requires_matching_labels
from dask_ensembles.errors import InputError, format_abridged, format_suggestion
from dask_ensembles.features.binned_rows import DENSE, build_layout, count_words
from dask_ensembles.features.target_encoding import TargetEncoding
from dask_ensembles.io.arrow_types import NUMBER, TEXT
from dask_ensembles.type_aliases import ColumnSelector


@dataclass(frozen=True, eq=False)
class Feature:
    """One numeric or categorical feature. A list or struct column has several."""

    name: str
    column: int  # index in `Schema.columns`
    logical_type: str | None  # None if every training value was missing
    edges: np.ndarray = field(default_factory=lambda: np.empty(0))
    categories: pa.Array | None = None  # canonical bytes; None for a numeric feature
    ordered: bool = True
    sparse: bool = False  # whether only the rows outside the default bin are stored

    @property
    def n_bins(self) -> int:
        return 1 + (len(self.edges) + 1 if self.categories is None else len(self.categories))

    @property
    def default_bin(self) -> int:
        """The bin of zero for a sparse feature, otherwise `DENSE`."""
        return 1 + int(self.edges.searchsorted(0.0)) if self.sparse else DENSE


@dataclass(frozen=True, eq=False)
class Schema:
    """The input columns of a model and the features derived from them."""

    columns: list[str]
    has_column_names: bool
    features: list[Feature]
    list_widths: dict[str, int]
    positions: Sequence[str] = ()  # for unnamed columns: all labels of the training data, including dropped ones
    target_encodings: Sequence[TargetEncoding] = ()  # their feature indices follow those of `features`

    @property
    def text_columns(self) -> set[str]:
        return {self.columns[feature.column] for feature in self.features if feature.logical_type == TEXT}

    @functools.cached_property
    def layout(self) -> np.ndarray:
        """The storage layout (see `binned_rows`) of `features`, followed by that of the target encodings."""
        base = build_layout(*np.array([(f.n_bins, not f.ordered, f.default_bin) for f in self.features]).T)
        n_bins = np.array([n for encoding in self.target_encodings for n in encoding.n_bins], np.int64)
        return np.vstack([base, build_layout(n_bins, 0 * n_bins, np.full_like(n_bins, DENSE), count_words(base))])

    @functools.cached_property
    def n_words(self) -> int:
        return count_words(self.layout)

    @functools.cached_property
    def sources(self) -> list[tuple[int, ...]]:
        """For each row of `layout`, the indices of the columns that it is derived from."""
        return [(feature.column,) for feature in self.features] + [
            tuple(self.features[source].column for source in encoding.sources)
            for encoding in self.target_encodings
            for _ in encoding.bins
        ]

    @functools.cached_property
    def all_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset of each feature's bin edges, and the concatenated edges."""
        edges = [feature.edges for feature in self.features]
        return np.cumsum([0, *map(len, edges)]), np.concatenate(edges)

    @functools.cached_property
    def is_dense_numeric(self) -> bool:
        """Whether each column is exactly one dense numeric feature."""
        names = [f.name for f in self.features if f.logical_type == NUMBER and f.categories is None and not f.sparse]
        return names == self.columns and len(names) == len(self.layout)

    def get_column_indices(self, columns: ColumnSelector, parameter_name: str) -> list[int]:
        """Return the index in `self.columns` of each name or position in `columns`."""
        return get_column_indices(columns, self.columns, parameter_name)

    def sum_by_column(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` (n_features, ...) to (n_columns, ...). A feature cross is divided equally among its columns."""
        totals = np.zeros((len(self.columns), *values.shape[1:]))
        for value, columns in zip(values, self.sources, strict=True):
            for column in columns:
                totals[column] += value / len(columns)
        return totals

    def match_columns(self, metadata: ColumnMetadata, estimator: str = "the model") -> list[str]:
        """Return the new data's name for each of `columns`, matching by position if either side has no names."""
        missing = [name for name in self.columns if name not in metadata.available_names]
        by_label = requires_matching_labels(self.has_column_names, self.positions, metadata)
        if not missing and (by_label or metadata.has_column_names or len(metadata.names) == len(self.columns)):
            return self.columns
        if by_label:
            unmatched = [name for name in metadata.names if name not in self.columns]
            hint = f"; for {missing[0]!r}, {format_suggestion(missing[0], unmatched)}" if unmatched else ""
            noun = "columns" if len(missing) > 1 else "column"
            raise InputError(f"{metadata.source_name} lacks the model's {noun} {format_abridged(missing)}{hint}")
        if len(metadata.names) == len(self.positions) > len(self.columns):
            data_names = dict(zip(self.positions, metadata.names, strict=True))
            return [data_names[name] for name in self.columns]
        if len(metadata.names) != len(self.columns):
            raise InputError(
                f"X has {len(metadata.names)} features, but {estimator} is expecting {len(self.columns)} features "
                "as input"
            )
        return metadata.names


def get_column_indices(columns: ColumnSelector, column_names: Sequence[str], parameter_name: str) -> list[int]:
    """Return the index in `column_names` of each name or position in `columns`. Errors cite `parameter_name`."""
    indices = []
    for column in [columns] if isinstance(columns, str | int | Integral) else columns:
        if str(column) in column_names:
            indices.append(column_names.index(str(column)))
        elif isinstance(column, Integral) and 0 <= int(column) < len(column_names):
            indices.append(int(column))
        else:
            raise InputError(
                f"{parameter_name} names {column!r}, which is not a feature; "
                f"{format_suggestion(str(column), column_names)}"
            )
    if not indices or len(set(indices)) < len(indices):
        raise InputError(f"{parameter_name} must be non-empty and contain no duplicates; got {columns!r}")
    return indices


def select_feature_columns(
    metadata: ColumnMetadata, features: Sequence[str] | None, drop: Sequence[str] | None
) -> list[str]:
    """Return `features` (by default every column) without `drop`. Raise if either names an unknown column."""
    selected = metadata.names if features is None else normalize_column_names(features)
    dropped = normalize_column_names([] if drop is None else drop)
    metadata.require_columns(selected, "the feature")
    metadata.require_columns(dropped, "the dropped column")
    return [name for name in dict.fromkeys(selected) if name not in dropped]


def normalize_column_names(names: Iterable[object]) -> list[str]:
    """Return one name or several as a list of distinct strings."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(map(str, names)))
