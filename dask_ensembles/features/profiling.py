"""The first pass over the data, which profiles the columns. Its result is independent of the partitioning."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial

import numpy as np
import pyarrow as pa

from dask_ensembles.dataset.dataset import Dataset
from dask_ensembles.dataset.partitions import Batch, Partition, build_column_error
from dask_ensembles.dataset.targets import LabelSet, TargetReader, read_numbers, read_weights
from dask_ensembles.errors import InputError
from dask_ensembles.features.bin_edges import NumericSketch, SparseNumericSketch, compute_exact_edges
from dask_ensembles.features.categories import CategoryCounts, find_category_indices, hash_long_categories
from dask_ensembles.features.schema import Feature, Schema
from dask_ensembles.io.arrow_types import (
    NUMBER,
    TEXT,
    adapt_to_logical_type,
    convert_to_numbers,
    decode_array,
    describe_ragged_lists,
    encode_categories,
    get_logical_type,
    is_all_missing,
)
from dask_ensembles.io.fragments import compute_batch_rows
from dask_ensembles.io.sparse import SparseColumns, parse_column_position
from dask_ensembles.limits import MAX_CATEGORIES, MAX_FEATURES
from dask_ensembles.numerics.exact_sum import sum_exactly
from dask_ensembles.numerics.keyed_random import RandomStream, draw_fractions, make_key
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Runtime, TaskContext
from dask_ensembles.settings import get_local_thread_count

SAMPLE_ELEMENTS = 2**24  # the target for sampled rows times columns
SAMPLE_ROWS = (2_000, 100_000)  # the minimum and maximum sample size
SPARSE_DENSITY, MIN_SPARSE_FEATURES = 0.1, 32  # denser or fewer columns are faster in dense storage
_SAMPLE_KEY = make_key(0, RandomStream.BIN_EDGES)  # not the fit's seed, so that fits with any seed can share the bins


@dataclass(frozen=True)
class ProfileConfig:
    """The columns to profile and their roles."""

    columns: Sequence[str]
    target: str | None
    weight: str | None
    classify: bool
    categorical: Collection[str]
    max_bins: int
    sample_fraction: float = 1.0
    zero_weight_labels: Collection[Hashable] = ()  # the labels with class_weight 0
    fitted_features: Mapping[str, Feature] = field(default_factory=dict)  # of a warm start, by their names in the data


@dataclass
class _ColumnProfile:
    path: tuple[int, ...]  # the column's index, then the indices within its lists and structs
    logical_type: str | None = None
    source_name: str = ""
    sketch: NumericSketch | CategoryCounts | None = None  # None while every value is missing


class MixedCategoricalError(ValueError):
    """A numeric column is categorical in some files only, so it must be profiled again as categorical in all."""


class DatasetProfile:
    """Mergeable statistics of the labels, weights and flattened columns of some rows."""

    def __init__(self, config: ProfileConfig) -> None:
        self.config = config
        self.labels = LabelSet(config.target) if config.classify and config.target is not None else None
        self.total_weight, self.n_sampled = Fraction(0), 0
        self.weighted_row_count = 0  # rows with non-zero sample weight and class weight; only these are profiled
        self.profiled_weight = Fraction(0)  # the sum of their sample weights
        self.aliases: dict[str, set[bytes]] = {}  # by feature: the data's representations of fitted categories
        self._columns: dict[str, _ColumnProfile] = {}
        self._list_widths: dict[str, int] = {}
        self._sparse_sketch: SparseNumericSketch | None = None

    def add_batch(self, batch: Batch) -> None:
        """Validate the targets and weights of `batch`, and profile its rows that have non-zero weight."""
        config = self.config
        if self.labels is not None:
            self.labels.add_batch(batch)
        elif config.target is not None:
            read_numbers(batch, config.target, "target")
        weights = None if config.weight is None else read_weights(batch, config.weight)
        batch_weight = batch.n_rows if weights is None else sum_exactly(weights)
        self.total_weight += batch_weight
        row_mask = self._find_weighted_rows(batch, weights)
        rows = np.arange(batch.first_row, batch.first_row + batch.n_rows)
        if row_mask is not None:
            rows = rows[row_mask]
            batch_weight = len(rows) if weights is None else sum_exactly(weights * row_mask)
        self.profiled_weight += batch_weight
        self.weighted_row_count += len(rows)
        sampled = np.flatnonzero(draw_fractions(_SAMPLE_KEY, rows) < config.sample_fraction)
        self.n_sampled += len(sampled)
        column_indices = {column: i for i, column in enumerate(config.columns)}
        columns = config.columns
        if isinstance(batch.columns, SparseColumns):
            if self._sparse_sketch is None:
                positions = [parse_column_position(name) for name in columns if name not in config.categorical]
                self._sparse_sketch = SparseNumericSketch(positions, config.max_bins, config.sample_fraction < 1)
            self._sparse_sketch.add_batch(batch.columns, sampled, row_mask)
            columns = [name for name in columns if name in config.categorical]
        has_many_sources = len(batch.sources) > 1
        is_sampled = config.sample_fraction < 1
        for column, (name, position, unfiltered) in batch.flatten_columns(columns, self._list_widths):
            array = unfiltered if row_mask is None else _filter_rows(unfiltered, row_mask)
            if (fitted := config.fitted_features.get(name)) is not None:
                array = adapt_to_logical_type(array, fitted.logical_type)
                self._add_aliases(name, array, fitted)
            incoming = _ColumnProfile((column_indices[column], *position))
            if not is_all_missing(array):
                source = batch.find_source_with_values(unfiltered) if has_many_sources else batch.get_source_name()
                incoming.logical_type, incoming.source_name = get_logical_type(array.type), source
                if self._is_categorical(column, name, array):
                    incoming.sketch = CategoryCounts()
                else:
                    incoming.sketch = NumericSketch(config.max_bins, frozenset() if is_sampled else None)
            sketch = self._register_column(name, incoming)
            if sketch is not None and incoming.sketch is not None:
                sketch.add_batch(array, sampled)

    def _find_weighted_rows(self, batch: Batch, weights: np.ndarray | None) -> np.ndarray | None:
        """Return a mask of the rows with non-zero sample weight and class weight, or None if that is every row."""
        row_mask = None if weights is None else weights > 0
        if self.labels is not None and self.config.zero_weight_labels:
            batch_labels = LabelSet(self.labels.column)
            batch_labels.add_batch(batch)
            classes = batch_labels.get_classes()
            class_mask = np.array([label not in self.config.zero_weight_labels for label in classes.tolist()])
            codes, _ = TargetReader(self.config.target, None, classes).read_targets(batch)
            row_mask = class_mask[codes] if row_mask is None else class_mask[codes] & row_mask
        return None if row_mask is None or row_mask.all() else row_mask

    def _add_aliases(self, name: str, array: pa.Array, fitted: Feature) -> None:
        """Record the values that match a fitted category in another form, as float32 0.1 matches float64 0.1."""
        if fitted.categories and get_logical_type(array.type) == fitted.logical_type:
            codes, categories = encode_categories(array)
            matched = categories.take(np.unique(codes[find_category_indices(array, fitted.categories, name) > 0]))
            self.aliases.setdefault(name, set()).update(hash_long_categories(matched).to_pylist())

    def _is_categorical(self, column: str, name: str, array: pa.Array) -> bool:
        if get_logical_type(array.type) == TEXT:
            return True
        if (fitted := self.config.fitted_features.get(name)) is not None:
            return fitted.categories is not None
        if column in self.config.categorical or name in self.config.categorical:
            return True
        return pa.types.is_dictionary(array.type) and not _is_ascending(array)

    def _register_column(self, name: str, incoming: _ColumnProfile) -> NumericSketch | CategoryCounts | None:
        """Check `incoming` against the earlier profile of the feature `name`, and return the sketch to update."""
        known = self._columns.setdefault(name, incoming)
        if len(self._columns) > MAX_FEATURES:
            raise InputError(f"the data has more than {MAX_FEATURES:,} features, which is the limit")
        if known.path[0] != incoming.path[0]:
            raise InputError(f"two columns flatten to a feature named {name!r}; rename or drop one")
        known.path = min(known.path, incoming.path)
        if known.sketch is None:
            known = self._columns[name] = replace(incoming, path=known.path)
        elif incoming.logical_type not in (None, known.logical_type):
            raise InputError(
                f"column {name!r} holds {known.logical_type} in {known.source_name}, "
                f"but {incoming.logical_type} in {incoming.source_name}"
            )
        elif incoming.sketch is not None and type(incoming.sketch) is not type(known.sketch):
            raise MixedCategoricalError(name)
        return known.sketch

    def merge_profile(self, other: DatasetProfile) -> None:
        """Add the profile of other rows."""
        if self.labels is not None and other.labels is not None:
            self.labels.merge(other.labels)
        self.total_weight += other.total_weight
        self.n_sampled += other.n_sampled
        self.weighted_row_count += other.weighted_row_count
        self.profiled_weight += other.profiled_weight
        for name, aliases in other.aliases.items():
            self.aliases.setdefault(name, set()).update(aliases)
        if self._sparse_sketch is not None and other._sparse_sketch is not None:
            self._sparse_sketch.merge_sketch(other._sparse_sketch)
        self._sparse_sketch = self._sparse_sketch or other._sparse_sketch
        for name, width in other._list_widths.items():
            if (known_width := self._list_widths.setdefault(name, width)) != width:
                raise build_column_error(name, "the data", describe_ragged_lists(*sorted([width, known_width])))
        for name, incoming in other._columns.items():
            sketch = self._register_column(name, incoming)
            if sketch is not None and incoming.sketch is not None and sketch is not incoming.sketch:
                sketch.merge_sketch(incoming.sketch)  # type: ignore[arg-type]

    def compact_buffers(self) -> None:
        """Compact every sketch, before the profile is sent to the client."""
        for column in self._columns.values():
            if column.sketch is not None:
                column.sketch.compact_buffers()

    def finalize_sketches(self) -> None:
        """Split the sparse sketch by column and compute the densities. Call once, after the last merge."""
        if self._sparse_sketch is not None:
            names = [(i, name) for i, name in enumerate(self.config.columns) if name not in self.config.categorical]
            for (i, name), sketch in zip(names, self._sparse_sketch.split_by_column(self.n_sampled), strict=True):
                self._columns[name] = _ColumnProfile((i,), NUMBER, sketch=sketch)
        for sketch in self.numeric_sketches.values():
            sketch.density = 1 - sketch.n_zeros / max(self.n_sampled, 1)

    @property
    def numeric_sketches(self) -> dict[str, NumericSketch]:
        """The sketch of each numeric feature, by name."""
        return {name: c.sketch for name, c in self._columns.items() if isinstance(c.sketch, NumericSketch)}

    def find_undersampled(self) -> dict[str, NumericSketch]:
        """Return the sketches of the sparse columns whose sample has too few non-zero values for bin edges."""
        top_level = set(self.config.columns)
        return {
            name: sketch
            for name, sketch in self.numeric_sketches.items()
            if sketch.distinct is None
            and sketch.density < SPARSE_DENSITY
            and sketch.n_non_zero < SAMPLE_ROWS[0]
            and name in top_level
        }

    def replace_sketches(self, resampled: DatasetProfile) -> None:
        """Use the numeric sketches of `resampled`, a profile of some columns with a larger sample."""
        for name, sketch in resampled.numeric_sketches.items():
            self._columns[name].sketch = sketch

    def build_schema(self, template: Schema, allow_sparse: bool, progress: Progress) -> Schema:
        """Return `template` with the profiled features and list widths."""
        if not self._columns:
            raise InputError("none of the selected feature columns has any values")
        features = self.build_features(allow_sparse, progress)
        return replace(template, features=features, list_widths=dict(sorted(self._list_widths.items())))

    def build_features(self, allow_sparse: bool = False, progress: Progress | None = None) -> list[Feature]:
        """Compute the bin edges and vocabularies. Truncated vocabularies are reported to `progress`, if provided."""
        sketches = self.numeric_sketches
        distinct = {name: sketch.distinct for name, sketch in sketches.items() if sketch.distinct is not None}
        edges = dict(zip(distinct, compute_exact_edges(distinct.values()), strict=True))
        sampled = {name: sketch for name, sketch in sketches.items() if name not in distinct}
        with ThreadPoolExecutor(get_local_thread_count()) as pool:
            futures = {
                name: pool.submit(s.compute_quantile_edges) for name, s in sampled.items() if s.n_non_zero > 10_000
            }
            for name, sketch in sampled.items():
                edges[name] = futures[name].result() if name in futures else sketch.compute_quantile_edges()
        sparse = {name for name in sketches if sketches[name].density < SPARSE_DENSITY and len(edges[name]) < 255}
        if not allow_sparse or len(sparse) < MIN_SPARSE_FEATURES:
            sparse.clear()
        return [
            Feature(name, column.path[0], column.logical_type, edges[name], sparse=name in sparse)
            if name in edges
            else _build_categorical_feature(name, column, progress)
            for name, column in sorted(self._columns.items(), key=lambda item: (item[1].path, item[0]))
        ]


def _filter_rows(array: pa.Array, row_mask: np.ndarray) -> pa.Array:
    is_view = pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type)  # no filter kernel
    return (decode_array(array) if is_view else array).filter(row_mask)


def _is_ascending(array: pa.DictionaryArray) -> bool:
    """Return whether `array` is an ordered categorical of ascending numbers, which Parquet reads back as numeric."""
    return array.type.ordered and bool((np.diff(convert_to_numbers(array.dictionary)) > 0).all())


def _build_categorical_feature(name: str, column: _ColumnProfile, progress: Progress | None) -> Feature:
    """Build the feature of a categorical or entirely missing column, and report dropped categories."""
    if not isinstance(column.sketch, CategoryCounts) or column.logical_type is None:
        return Feature(name, column.path[0], None)
    categories, ordered, n_seen = column.sketch.build_vocabulary(column.logical_type)
    feature = Feature(name, column.path[0], column.logical_type, categories=categories, ordered=ordered)
    if progress is None:
        return feature
    outcome = f"kept the {len(categories):,} most frequent; the others are treated as missing"
    if not len(categories):
        progress.emit_warning(f"Column {name!r} looks like an id: no category repeats, so the model ignores it.")
    elif n_seen is None:
        progress.emit_warning(f"Column {name!r} has more than {MAX_CATEGORIES:,} categories: {outcome}.")
    elif n_seen > len(categories):
        progress.record_message(f"Column {name!r} has {n_seen:,} categories: {outcome}.")
    return feature


def _profile_partition(
    config: ProfileConfig, partition: Partition, columns: Sequence[str], context: TaskContext
) -> DatasetProfile:
    profile = DatasetProfile(config)
    for batch in partition.read_batches(context, columns, compute_batch_rows(len(config.categorical))):
        profile.add_batch(batch)
    profile.compact_buffers()
    return profile


def profile_dataset(runtime: Runtime, data: Dataset, config: ProfileConfig, progress: Progress) -> DatasetProfile:
    """Profile `config.columns`, replacing `config.sample_fraction` to obtain the required sample size.

    The data is scanned again if zero weights or sparse columns leave too few values in the sample.
    """
    sample_size = float(np.clip(SAMPLE_ELEMENTS // max(len(config.columns), 1), *SAMPLE_ROWS))
    config = replace(config, sample_fraction=sample_size / data.n_rows)
    try:
        profile = _scan_dataset(runtime, data, config, progress)
    except MixedCategoricalError as error:
        return profile_dataset(runtime, data, replace(config, categorical={*config.categorical, *error.args}), progress)
    if config.sample_fraction < 1 and 0 < profile.weighted_row_count <= max(sample_size, data.n_rows / 2):
        # Zero-weight rows made the sample too small.
        config = replace(config, sample_fraction=sample_size / profile.weighted_row_count)
        profile = _scan_dataset(runtime, data, config, progress)
    if config.sample_fraction < 1 and (undersampled := profile.find_undersampled()):
        counts = [sketch.n_non_zero + 1 for sketch in undersampled.values()]
        fraction = config.sample_fraction * min(SAMPLE_ELEMENTS / sum(counts), SAMPLE_ROWS[1] / max(counts))
        sparse_config = replace(config, columns=sorted(undersampled), categorical=(), sample_fraction=fraction)
        if profile.weighted_row_count == data.n_rows:
            sparse_config = replace(sparse_config, target=None, weight=None)
        profile.replace_sketches(_scan_dataset(runtime, data, sparse_config, progress))
    return profile


def _scan_dataset(runtime: Runtime, data: Dataset, config: ProfileConfig, progress: Progress) -> DatasetProfile:
    """Profile every partition once, and merge the results."""
    columns = [*config.columns, *(name for name in (config.target, config.weight) if name is not None)]
    jobs = [p.build_job(partial(_profile_partition, config, p, columns), "reading") for p in data.partitions]
    merged = DatasetProfile(config)
    for profile in runtime.run_with_progress(jobs, progress, "Surveying"):
        merged.merge_profile(profile)
    merged.finalize_sketches()
    return merged
