"""The input of composite and external models: rows binned once for all members, with raw values if any needs them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import sklearn

from dask_ensembles.dataset.partitions import Batch, Partition
from dask_ensembles.dataset.targets import OFFSET
from dask_ensembles.features.bin_mapper import BinMapper
from dask_ensembles.features.binned_rows import BinnedRows
from dask_ensembles.features.raw_values import RawValueReader
from dask_ensembles.features.target_encoding import append_target_encodings
from dask_ensembles.model.encoding import EncodedRows, Encoder, SklearnConfig
from dask_ensembles.model.ensemble import Aggregator
from dask_ensembles.runtime.base import Job, TaskContext
from dask_ensembles.training_data.blocks import Block, read_raw_blocks
from dask_ensembles.training_data.training_set import TrainingSet


class RawValueAggregator(Aggregator):
    """An aggregator whose members may predict from raw values instead of bins."""

    @property
    def needs_raw_values(self) -> bool:
        return True

    def build_encoder(self, columns: Sequence[str], auxiliary_columns: Mapping[str, str | float]) -> Encoder:
        reader = RawValueReader(self.schema, columns) if self.needs_raw_values else None
        bin_mapper = BinMapper(self.schema, columns)
        return CompositeEncoder(bin_mapper, auxiliary_columns, len(self.baseline), reader, sklearn.get_config())


@dataclass(frozen=True)
class CompositeEncoder(Encoder):
    """An encoder that adds raw values and the caller's scikit-learn configuration to the bins."""

    raw_value_reader: RawValueReader | None
    sklearn_config: SklearnConfig

    def __call__(self, batch: Batch) -> EncodedRows:
        bins, reader = self.bin_mapper(batch), self.raw_value_reader
        return EncodedRows(bins, None, reader and reader(batch), self.sklearn_config)


def requires_raw_values(aggregator: Aggregator) -> bool:
    """Return whether any member predicts from raw values."""
    return isinstance(aggregator, RawValueAggregator) and aggregator.needs_raw_values


def adapt_composite_input(aggregator: Aggregator, rows: EncodedRows) -> EncodedRows:
    """Convert a composite model's `rows` to the input of its member `aggregator`, by adding target encodings."""
    if isinstance(aggregator, RawValueAggregator):
        return rows
    schema = aggregator.schema
    packed_bins = append_target_encodings(rows.bins.packed_bins, schema.layout, schema.target_encodings)
    return EncodedRows(BinnedRows(packed_bins), rows.offsets)


def iter_block_inputs(
    aggregator: Aggregator, partition: Partition, blocks: Sequence[Block], context: TaskContext
) -> Iterator[EncodedRows]:
    """Yield each training block as model input. `partition` is read again only if raw values are required."""
    columns, tables = aggregator.schema.columns, None
    if requires_raw_values(aggregator):
        tables = read_raw_blocks(RawValueReader(aggregator.schema, columns), columns, partition, blocks, context)
    for block in blocks:
        offsets = block.auxiliary_columns[OFFSET].load_array() if OFFSET in block.auxiliary_columns else None
        yield EncodedRows(block.load_bins(), offsets, tables and next(tables))


def build_block_job(
    data: TrainingSet,
    index: int,
    aggregator: Aggregator,
    function: Callable[[TaskContext], object],
    additional_dependencies: Mapping[str, Sequence[int]],
) -> Job:
    """Build a job for a `function` that calls `iter_block_inputs` on partition `index`."""
    read_job, dependencies = data.jobs[index], {data.blocks.name: [index], **additional_dependencies}
    if requires_raw_values(aggregator):
        dependencies |= read_job.dependencies
    function = partial(call_with_config, sklearn.get_config(), function)
    return Job(function, f"predicting partition {index}", dependencies, read_job.size)


def call_with_config[T](config: SklearnConfig, function: Callable[..., T], *arguments: object) -> T:
    """Call `function` with scikit-learn's configuration set to `config`."""
    with sklearn.config_context(**config):
        return function(*arguments)
