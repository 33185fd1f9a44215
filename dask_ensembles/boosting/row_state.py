"""The per-row training state of a block. All of it can be recomputed from the block and the trees so far."""

import functools
import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import cast

import numpy as np

from dask_ensembles.boosting.grower.histogram_layout import AccumulationPlan, FeaturePacking
from dask_ensembles.boosting.grower.row_partition import BlockGroup, BlockSample, PendingSplits
from dask_ensembles.dataset.groups import find_group_starts
from dask_ensembles.dataset.targets import GROUP, GROUPS, OFFSET
from dask_ensembles.features.binned_rows import BinnedRows
from dask_ensembles.model.traversal import add_tree_predictions
from dask_ensembles.model.trees import Trees
from dask_ensembles.numerics.buffers import grow_buffer
from dask_ensembles.numerics.jit import make_readonly
from dask_ensembles.numerics.keyed_random import RandomStream, draw_fractions, make_key
from dask_ensembles.runtime.spill import SpillableArray, SpillAllocator
from dask_ensembles.training_data.blocks import Block

BYTES_PER_OUTPUT = 18  # per row: a score, two derivatives and a row index
MONITORED_ROWS = 20_000
MAX_UNTRACKED_NODES = 256  # the row ranges of more nodes count against the memory budget
_SAMPLE_DTYPES = np.float32, np.uint16, np.uint16, np.uint32, np.uint32, np.uint32  # see `allocate_sample`


@dataclass(frozen=True)
class RowWeighting:
    """The weights of the training rows, and the internal validation split."""

    seed: int
    class_weights: np.ndarray | None
    weight_scale: float
    validation_fraction: float  # 0 if there is no internal split
    preceding_class_counts: np.ndarray  # (n_partitions + 1, n_classes): rows before each partition, then in total
    draw: int  # selects one of the random splits
    held_out_groups: np.ndarray | None = None  # hashes of GROUPS values; if None, each group is drawn independently

    @property
    def n_rows(self) -> int:
        return int(self.preceding_class_counts[-1].sum())

    @property
    def validation_key(self) -> np.uint64:
        return make_key(self.seed, RandomStream.VALIDATION, self.draw)

    def compute_weights(self, block: Block) -> np.ndarray | None:
        """Return scaled sample weights times class weights, or None if that equals `block.weights`."""
        if self.class_weights is None and (block.weights is None or self.weight_scale == 1):
            return None
        weights = np.ones(block.n_rows) if block.weights is None else block.weights.load_array() * self.weight_scale
        return weights if self.class_weights is None else self.class_weights[block.targets.load_array()] * weights

    def compute_training_weights(self, block: Block) -> np.ndarray:
        """Return each row's weight, which is zero if the row is held out."""
        if (weights := self.compute_weights(block)) is None:
            weights = np.ones(block.n_rows) if block.weights is None else block.weights.load_array()
        return weights * ~self.compute_validation_mask(block) if self.validation_fraction else weights

    def compute_validation_mask(self, block: Block) -> np.ndarray:
        """Hold out entire groups if there are any, else one random row per 1 / fraction consecutive rows of a class."""
        key = self.validation_key
        if self.held_out_groups is not None:
            return np.isin(block.auxiliary_columns[GROUPS].load_array(), self.held_out_groups)
        if (groups := block.auxiliary_columns.get(GROUP, block.auxiliary_columns.get(GROUPS))) is not None:
            return draw_fractions(key, groups.load_array().astype(np.int64)) < self.validation_fraction
        codes, ranks = block.compute_class_ranks(self.preceding_class_counts)
        numerator, denominator = Fraction(self.validation_fraction).limit_denominator(10_000).as_integer_ratio()
        strata = ranks * numerator // denominator
        start, stop = -(-strata * denominator // numerator), -(-(strata + 1) * denominator // numerator)
        class_counts = self.preceding_class_counts[-1]
        fractions = draw_fractions(key, strata * len(class_counts) + codes)
        is_drawn = ranks == start + (fractions * (stop - start)).astype(np.int64)
        return np.asarray(is_drawn & (stop <= class_counts[codes]))

    def select_monitored_rows(self, block: Block) -> np.ndarray:
        """Return the row indices for the training loss: a sample of rows or groups, independent of block boundaries."""
        step = max(1, self.n_rows // MONITORED_ROWS)
        if GROUP in block.auxiliary_columns:
            return np.flatnonzero(block.auxiliary_columns[GROUP].load_array() % np.uint64(step) == 0)
        return np.arange(-block.first_row % step, block.n_rows, step)


@dataclass(frozen=True)
class RowStateConfig:
    """The inputs of `RowState` that all blocks share."""

    weighting: RowWeighting
    layout: np.ndarray
    n_scores: int
    n_trees: int  # per round
    can_pack: bool
    encode_block: Callable[[Block], np.ndarray] | None = None  # returns packed bins with the target encodings appended
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # distinguishes the runs of one fit

    @functools.cached_property
    def packing(self) -> FeaturePacking:
        return FeaturePacking.build_from_layout(self.layout, self.can_pack)

    def get_accumulation_plan(self, key: bytes) -> AccumulationPlan:
        """Return the plan for the histogram layout `key`. The most recent one is cached."""
        plan: AccumulationPlan | None = vars(self).get("_cached_plan")
        if plan is None or plan.key != key:
            plan = vars(self)["_cached_plan"] = AccumulationPlan.build_from_key(self.packing.layout, key)
        return plan


class RowState:
    """The training state of one block. A validation block has no `derivatives`, `order` or `ranges`.

    scores : float64 (n_scores, n_rows), the raw predictions after `n_rounds` rounds.
    derivatives : float32 (n_trees, n_rows, 2), the gradients and hessians.
    order : uint16 (n_trees, n_rows), row indices, partitioned by node.
    ranges : int32 (n_nodes, 2), each node's start and stop in the flattened `order`.
    """

    def __init__(self, block: Block, config: RowStateConfig, allocator: SpillAllocator) -> None:
        self.config, self.n_rows, self._allocator, self._sparse = config, block.n_rows, allocator, block.sparse
        store, groups = allocator.store_array, block.auxiliary_columns.get(GROUP)
        self.packed_bins = block.packed_bins
        if config.encode_block is not None:
            self.packed_bins = store(make_readonly(config.encode_block(block)))
        self.scores = store(np.zeros((config.n_scores, block.n_rows)))
        self.n_rounds: int | None = None  # None until `scores` includes the baseline
        weights = config.weighting.compute_weights(block)
        self.weights = block.weights if weights is None else store(weights)
        self.group_starts = None if groups is None else find_group_starts(groups.load_array())
        self.is_training = block.dataset == 0
        self.training_mask: SpillableArray | None = None  # None if every row trains
        self.held_out_rows: SpillableArray | None = None
        self.n_sampled = 0
        self._sample_buffers: list[SpillableArray] = []
        self._sample_shapes: list[tuple[int, ...]] = []  # empty unless the sample is a copy
        self._block_group: BlockGroup | None = None
        if not self.is_training:
            return
        self._grower_bins = self.packed_bins
        if config.packing.source is not None:
            self._grower_bins = store(config.packing.pack_features(self.packed_bins.load_array()))
        self.derivatives = store(np.zeros((config.n_trees, block.n_rows, 2), np.float32))
        self.order = store(np.zeros((config.n_trees, block.n_rows), np.uint16))
        self.ranges = SpillableArray(np.zeros((config.n_scores, 2), np.int32))
        mask = np.ones(block.n_rows, bool) if self.weights is None else self.weights.load_array() > 0
        if config.weighting.validation_fraction:
            is_held_out = config.weighting.compute_validation_mask(block)
            self.held_out_rows = store(np.flatnonzero(is_held_out).astype(np.uint16))
            mask &= ~is_held_out
        self.training_mask = None if mask.all() else store(mask)

    @classmethod
    def get_or_create(cls, block: Block, config: RowStateConfig, allocator: SpillAllocator) -> RowState:
        """Return the block's state, replacing one that belongs to another `config`."""
        if block.state is None or get_row_state(block).config.token != config.token:
            block.state = None  # frees the old state before the new one is allocated
            block.state = cls(block, config, allocator)
        return get_row_state(block)

    @property
    def training_rows(self) -> np.ndarray | slice:
        """A mask or slice that selects the rows with non-zero weight that are not held out."""
        return slice(None) if self.training_mask is None else self.training_mask.load_array()

    @property
    def sample_is_copied(self) -> bool:
        return bool(self._sample_shapes)

    def get_weights(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the weights of `rows`, which are ones if the fit is unweighted."""
        return (np.broadcast_to(1.0, self.n_rows) if self.weights is None else self.weights.load_array())[rows]

    def add_trees(self, trees: Trees, scores: np.ndarray) -> None:
        """Add the predictions of `trees` for this block's rows to `scores`."""
        add_tree_predictions(trees, self.config.layout, self._load_bins(self.packed_bins), scores)

    def _load_bins(self, packed_bins: SpillableArray) -> BinnedRows:
        return BinnedRows(packed_bins.load_array(), *(array.load_array() for array in self._sparse))

    def load_all_rows(self) -> BlockSample:
        """Return the grower's arrays for every row of the block."""
        bins = self._load_bins(self._grower_bins)
        return BlockSample(bins, self.derivatives.load_array(), self.order.load_array(), slice(None))

    def load_sample(self) -> BlockSample:
        """Return the grower's arrays for this round: the copied sample if there is one, else all rows."""
        if not self._sample_shapes:
            return self.load_all_rows()
        arrays = [
            buffer.load_array()[: math.prod(shape)].reshape(shape)
            for buffer, shape in zip(self._sample_buffers, self._sample_shapes, strict=True)
        ]
        return BlockSample(BinnedRows(*arrays[3:]), *arrays[:3])

    def allocate_sample(self, n_rows: int, bins: BinnedRows, n_entries: int) -> BlockSample:
        """Return uninitialized arrays for a copy of `n_rows` rows of `bins`, with `n_entries` sparse entries."""
        n_trees, buffers, self._block_group = self.config.n_trees, self._sample_buffers, None
        # Derivatives, order, source rows and packed bins; then sparse row starts and entries.
        self._sample_shapes = [(n_trees, n_rows, 2), (n_trees, n_rows), (n_rows,), (len(bins.packed_bins), n_rows)]
        self._sample_shapes += [(n_rows + 1,), (n_entries,)] if bins.has_sparse else []
        for i, size in enumerate(map(math.prod, self._sample_shapes)):
            if i == len(buffers) or buffers[i].size < size:  # over-allocate, because scratch space is never reused
                buffers[i : i + 1] = [
                    self._allocator.store_array(grow_buffer(np.empty(0, _SAMPLE_DTYPES[i]), size, 1.25))
                ]
        return self.load_sample()

    def prefetch_sample(self) -> None:
        """Start reading the arrays of `load_sample` from scratch space."""
        if self.is_training:
            prefetch_all(*self._sample_buffers or (self._grower_bins, *self._sparse, self.derivatives, self.order))

    def get_block_group(self, n_nodes: int = 0) -> BlockGroup:
        """Return the sample as kernel input, with capacity for the row ranges of `n_nodes` nodes."""
        if self.ranges.size < 2 * n_nodes:
            ranges, self._block_group = grow_buffer(self.ranges.load_array(), n_nodes), None
            is_large = n_nodes > MAX_UNTRACKED_NODES
            self.ranges = self._allocator.store_array(ranges) if is_large else SpillableArray(ranges)
        group = self._block_group or BlockGroup.build_from_sample(self.load_sample(), self.ranges.load_array())
        self._block_group = None if self._allocator.has_spilled else group  # caching would keep scratch files mapped
        return group

    def apply_splits(self, splits: PendingSplits) -> np.ndarray:
        """Partition the sample's rows by `splits`, and return the row ranges of all nodes."""
        splits.partition_rows(self.get_block_group(splits.n_nodes), self.config.packing.layout, self._allocator.buffers)
        return self.ranges.load_array()


def get_row_state(block: Block) -> RowState:
    """Return the state that `RowState.get_or_create` attached to `block`."""
    return cast("RowState", block.state)


def load_offsets(block: Block) -> np.ndarray | None:
    """Return the first output's offset (base margin plus log exposure) for each row, if the fit has offsets."""
    return block.auxiliary_columns[OFFSET].load_array()[0] if OFFSET in block.auxiliary_columns else None


def prefetch_all(*arrays: SpillableArray | None) -> None:
    """Start reading any of `arrays` that are in scratch space."""
    for array in arrays:
        if array is not None:
            array.prefetch_arrays()
