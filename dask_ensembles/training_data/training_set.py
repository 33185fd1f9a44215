"""Construction of the training set: open the inputs of `fit`, profile them, and bin them into blocks."""

import hashlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dask_ensembles.dataset.dataset import ColumnMetadata, DataInput, Dataset, open_dataset
from dask_ensembles.dataset.groups import align_partitions_to_groups
from dask_ensembles.dataset.targets import GROUPS, OFFSETS, TIME_COLUMN, is_number
from dask_ensembles.errors import InputError
from dask_ensembles.features.bin_mapper import BinMapper
from dask_ensembles.features.profiling import DatasetProfile, ProfileConfig, profile_dataset
from dask_ensembles.features.schema import Feature, Schema, normalize_column_names, select_feature_columns
from dask_ensembles.features.schema_extension import extend_features, get_data_names, replace_features
from dask_ensembles.io.arrow_types import TEXT
from dask_ensembles.io.dask_collections import warn_of_converted_objects
from dask_ensembles.io.filters import RowFilter
from dask_ensembles.limits import MAX_FEATURES
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Job, Runtime, ShardSet
from dask_ensembles.settings import get_setting
from dask_ensembles.training_data.blocks import (
    CLASS_WEIGHT,
    MAX_BLOCK_BYTES,
    MAX_BLOCK_ROWS,
    BinPartitionTask,
    BlockShardMetadata,
    TargetValidator,
)
from dask_ensembles.type_aliases import Filters

SMALL_MEAN_WEIGHT = 0.05  # weights with a smaller mean are rescaled
SMALL_BYTES = 2**24  # the maximum size of a training set whose blocks are marked as small
_TRAINING_ONLY_ROLES = {TIME_COLUMN, GROUPS}


@dataclass(frozen=True)
class FitInput:
    """The data arguments of `fit`."""

    training: DataInput
    features: Sequence[str] | None = None
    drop: Sequence[str] | None = None
    eval_sets: Sequence[DataInput] = ()
    validation_filter: Filters = None

    @property
    def in_memory_size(self) -> int | None:
        """The total size of the training and validation inputs, or None unless all are in memory."""
        sizes = [data_input.in_memory_size for data_input in (self.training, *self.eval_sets)]
        return None if None in sizes else sum(size or 0 for size in sizes)


def build_validation_inputs(eval_set: object, training: DataInput) -> list[DataInput]:
    """Parse `eval_set`: a list, or a tuple of tuples, is several validation sets; any other value is one."""
    if isinstance(eval_set, list) or (isinstance(eval_set, tuple) and all(isinstance(e, tuple) for e in eval_set)):
        return [_build_validation_input(entry, training) for entry in eval_set]
    return [] if eval_set is None else [_build_validation_input(eval_set, training)]


def _build_validation_input(entry: object, training: DataInput) -> DataInput:
    """Parse (X, y[, weights][, {role: values}]), or a table that has the column names of `training`."""
    required = training.auxiliary_columns
    auxiliary = {role: value for role, value in required.items() if isinstance(value, str) or is_number(value)}
    if isinstance(entry, tuple) and isinstance(entry[-1], Mapping):
        entry, auxiliary = entry[:-1], auxiliary | dict(entry[-1])
    auxiliary = {role: value for role, value in auxiliary.items() if role not in _TRAINING_ONLY_ROLES}
    if extra := auxiliary.keys() - required.keys():
        raise InputError(f"an eval_set has {min(extra)!r}, which the training rows lack")
    if missing := required.keys() - auxiliary.keys() - _TRAINING_ONLY_ROLES:
        role = min(missing)
        raise InputError(f"the training rows and each eval_set must both have {role}: (X, y, {{{role!r}: values}})")
    if not isinstance(entry, tuple) and isinstance(training.y, str):
        entry = entry, training.y, training.sample_weight if isinstance(training.sample_weight, str) else None
    if not isinstance(entry, tuple) or len(entry) not in (2, 3) or entry[1] is None:
        raise InputError("each eval_set must be (X, y) or (X, y, weights), or a table if y is a column name")
    return replace(DataInput(*entry), storage_options=training.storage_options, auxiliary_columns=auxiliary)


@dataclass(frozen=True)
class DataRequirements:
    """What a trainer requires of its training set. A warm start provides the fitted `schema` and `classes`."""

    classify: bool
    max_bins: int
    categorical_features: Sequence[str | int] | None  # names, positions or a boolean mask
    state_bytes: Callable[[int], int]  # the trainer's bytes per row, given the number of classes
    memory_fraction: float  # of a worker's memory budget that the blocks may use
    schema: Schema | None = None
    classes: np.ndarray | None = None
    allow_sparse: bool = False
    is_iterative: bool = False  # whether the blocks are read by a training loop, not by independent tasks
    check_targets: TargetValidator | None = None
    extends_schema: bool = True  # whether `schema` gains bin edges and categories for the new rows
    zero_weight_labels: frozenset[Hashable] = frozenset()  # the labels with class_weight 0
    checkpoint_features: Sequence[Feature] = ()  # of the checkpoint that the fit resumes, if any


@dataclass(frozen=True)
class TrainingSet:
    """The client's handle to the binned training and validation rows on the workers."""

    datasets: list[Dataset]  # the training rows, then each set of validation rows
    schema: Schema
    classes: np.ndarray | None
    blocks: ShardSet
    jobs: list[Job]  # that build the shards of `blocks`, one per partition
    shard_metadata: list[BlockShardMetadata]
    fixed_point_scale: float
    weight_scale: float  # a power of two that brings very small weights near 1
    in_memory: bool  # whether the training input is an in-memory table
    weighted_row_count: int  # the training rows with non-zero sample weight and class weight

    @property
    def n_classes(self) -> int | None:
        return None if self.classes is None else len(self.classes)

    @property
    def n_rows(self) -> int:
        return self.datasets[0].n_rows

    @property
    def cumulative_class_totals(self) -> np.ndarray:
        """The class totals before each training partition and after the last: (n_partitions + 1, n_classes, 2)."""
        n_partitions = len(self.datasets[0].partitions)
        totals = np.array([shard.class_totals for shard in self.shard_metadata[:n_partitions]], np.int64)
        return np.cumsum(np.concatenate([totals[:1] * 0, totals]), axis=0)

    @property
    def offset_columns(self) -> dict[str, str | None]:
        """The column name of each offset role in use, or None if its values are not a column of the table."""
        data = self.datasets[0]
        offsets = {role: data.auxiliary_columns[role] for role in OFFSETS if role in data.auxiliary_columns}
        return {
            role: str(name) if name in data.column_metadata.available_names else None for role, name in offsets.items()
        }

    @property
    def class_weight_totals(self) -> np.ndarray:
        """The sum of the sample weights of each class."""
        return np.asarray(self.cumulative_class_totals[-1, :, CLASS_WEIGHT] / self.fixed_point_scale)

    def compute_fingerprint(self) -> str:
        """Return a hash of the binned rows, schema and classes, independent of storage and partitioning."""
        digest, shards = hashlib.sha256(), iter(self.shard_metadata)
        for dataset in self.datasets:
            digest.update(f"{sum(next(shards).checksum for _ in dataset.partitions) % 2**64} ".encode())
        for feature in self.schema.features:
            categories = feature.categories and feature.categories.to_pylist()
            digest.update(repr((feature.name, feature.logical_type, categories, feature.ordered)).encode())
            digest.update(feature.edges.tobytes())
        digest.update(repr(None if self.classes is None else self.classes.tolist()).encode())
        return digest.hexdigest()


def build_training_set(
    runtime: Runtime, inputs: FitInput, requirements: DataRequirements, progress: Progress
) -> TrainingSet:
    """Open, profile and bin `inputs`, and persist the blocks on `runtime`."""
    datasets = _open_training(runtime, inputs, requirements.schema, progress)
    training = datasets[0]
    runtime.request_threads(len(training.partitions))
    training.warn_missing_columns(progress)
    metadata = training.column_metadata
    positions = () if metadata.has_column_names else metadata.names
    template = requirements.schema or Schema(training.columns, metadata.has_column_names, [], {}, positions)
    datasets += [_open_validation(runtime, eval_set, template, progress) for eval_set in inputs.eval_sets]
    datasets = [align_partitions_to_groups(runtime, dataset) for dataset in datasets]

    if requirements.schema is not None:
        training.read_keys_as_text(requirements.schema.text_columns, requirements.classes)
    profile = profile_dataset(runtime, training, _build_profile_config(training, requirements), progress)
    if not profile.total_weight:
        raise InputError(f"the weight {training.weight!r} is zero in every row; at least one must be non-zero")
    if not (n_weighted := profile.weighted_row_count):
        raise InputError("class_weight leaves no row with any weight")
    classes = requirements.classes
    if classes is None and profile.labels is not None:
        classes = profile.labels.get_classes()
        if len(classes) < 2:
            [label] = classes.tolist()
            raise InputError(f"the target {training.target!r} has only one class, {label!r}; at least two are required")
    schema = _build_schema(profile, template, training, requirements, progress)
    vocabularies = {f.name: f.categories for f in schema.features if f.logical_type == TEXT}
    warn_of_converted_objects(inputs.training.table, vocabularies, progress)

    fixed_point_scale = 1.0 if training.weight is None else 2.0 ** min(61 - math.frexp(profile.total_weight)[1], 1000)
    mean_weight = profile.profiled_weight / n_weighted
    weight_scale = 2.0 ** min(-math.frexp(mean_weight)[1], 1000) if mean_weight < SMALL_MEAN_WEIGHT else 1.0
    numeric_sketches = profile.numeric_sketches
    n_entries = sum(
        numeric_sketches[f.name].density for f in schema.features if f.sparse and f.name in numeric_sketches
    )
    row_bytes = 4 * (schema.n_words + math.ceil(n_entries)) + 16 + 8 * len(training.auxiliary_columns)
    row_bytes += requirements.state_bytes(1 if classes is None else len(classes))
    block_rows = int(np.clip(MAX_BLOCK_BYTES // row_bytes, 256, MAX_BLOCK_ROWS))
    jobs = []
    for dataset_index, dataset in enumerate(datasets):
        dataset.read_keys_as_text(schema.text_columns, classes)
        bin_mapper, reader = BinMapper(schema, dataset.columns), dataset.build_target_reader(classes)
        for i, partition in enumerate(dataset.partitions):
            task = BinPartitionTask(
                partition,
                dataset_index,
                i,
                bin_mapper,
                reader,
                block_rows,
                fixed_point_scale,
                requirements.check_targets,
            )
            jobs.append(partition.build_job(task, "binning"))
    n_rows = sum(job.size for job in jobs)
    n_elements = n_rows * len(schema.features)
    is_small_input = requirements.is_iterative and n_elements < get_setting("small-input-cells")
    is_small = (len(jobs) == 1 or is_small_input) and n_rows * row_bytes <= SMALL_BYTES
    blocks = ShardSet("blocks", requirements.memory_fraction, n_rows * row_bytes, is_small)
    with progress.track_phase("Binning", n_rows, "rows") as phase:
        shards = runtime.persist_shards(blocks, jobs, lambda job: phase.advance_steps(job.size))
    in_memory = inputs.training.in_memory_size is not None
    return TrainingSet(
        datasets, schema, classes, blocks, jobs, shards, fixed_point_scale, weight_scale, in_memory, n_weighted
    )


def _build_profile_config(training: Dataset, requirements: DataRequirements) -> ProfileConfig:
    """Configure the profile. In a warm start, each feature stays numeric or categorical, whatever its new type."""
    fitted: dict[str, Feature] = {}
    if requirements.schema is not None:
        pairs = zip(get_data_names(requirements.schema, training.columns), requirements.schema.features, strict=True)
        fitted = {name: feature for name, feature in pairs if feature.logical_type is not None}
    categorical = _resolve_categorical(requirements.categorical_features, training) - fitted.keys()
    categorical |= {name for name, feature in fitted.items() if feature.categories is not None}
    return ProfileConfig(
        training.columns if requirements.schema is None or requirements.extends_schema else [],
        training.target,
        training.weight,
        requirements.classify,
        categorical,
        int(requirements.max_bins),
        zero_weight_labels=requirements.zero_weight_labels,
        fitted_features=fitted,
    )


def _build_schema(
    profile: DatasetProfile, template: Schema, training: Dataset, requirements: DataRequirements, progress: Progress
) -> Schema:
    """Build a new schema from `profile`, or extend the schema of a warm start."""
    if requirements.schema is None:
        schema = profile.build_schema(template, requirements.allow_sparse, progress)
        features: Sequence[Feature] = schema.features
    else:
        schema, features = (
            requirements.schema,
            extend_features(requirements.schema, training.columns, profile, progress),
        )
    # The first release binned warm starts and zero-weight rows differently, and its checkpoints must resume. The data
    # fingerprint still covers every row's bins.
    may_differ = requirements.schema is not None or profile.weighted_row_count < training.n_rows
    if may_differ and [f.name for f in requirements.checkpoint_features] == [f.name for f in features]:
        features = requirements.checkpoint_features
    return replace_features(schema, features)


def _open_training(runtime: Runtime, inputs: FitInput, schema: Schema | None, progress: Progress) -> list[Dataset]:
    """Return the training dataset, followed by the rows that `validation_filter` selects if it is set."""
    row_filter = RowFilter.parse_filters(inputs.validation_filter)
    table = replace(inputs.training, additional_columns=row_filter.columns if row_filter else ())
    training = open_dataset(runtime, table, partial(_select_columns, inputs, schema), progress)
    training.require_rows()
    if not training.columns:
        raise InputError(f"found 0 feature(s) (shape=({training.n_rows}, 0)) while a minimum of 1 is required.")
    if row_filter is None:
        return [training]
    splits = [training.filter_rows(runtime, side) for side in (replace(row_filter, inverted=True), row_filter)]
    if not all(split.n_rows for split in splits):
        raise InputError(f"validation_filter matches {'no' if splits[0].n_rows else 'every'} row")
    return splits


def _select_columns(inputs: FitInput, schema: Schema | None, metadata: ColumnMetadata) -> list[str]:
    """Return the names of the training input's feature columns."""
    columns = select_feature_columns(metadata, inputs.features, inputs.drop)
    if len(columns) > MAX_FEATURES:
        raise InputError(f"the data has {len(columns):,} columns; the limit is {MAX_FEATURES:,}")
    return columns if schema is None else schema.match_columns(replace(metadata, names=columns))


def _open_validation(runtime: Runtime, data_input: DataInput, template: Schema, progress: Progress) -> Dataset:
    dataset = open_dataset(runtime, data_input, template.match_columns, progress)
    if not dataset.n_rows:
        raise InputError(f"there are no rows in the eval_set ({dataset.column_metadata.source_name})")
    dataset.warn_missing_columns(progress)
    return dataset


def _resolve_categorical(selector: Sequence[str | int] | None, training: Dataset) -> set[str]:
    """Return the column names that `categorical_features` selects by name, position or boolean mask."""
    if selector is None:
        return set()
    array, columns = np.asarray([selector] if isinstance(selector, str) else selector), training.columns
    if array.dtype.kind not in "biu":
        names = normalize_column_names(selector)
        training.column_metadata.require_columns(names, "the categorical feature")
        return set(names)
    try:
        return set(np.array(columns)[array].tolist())
    except IndexError:
        raise InputError(f"categorical_features={selector!r} does not fit the {len(columns)} features") from None
