"""Decision trees as flat arrays, and the encoding of their splits.

A split's *rule* is one int32 that specifies which bins go left:

- A threshold rule, `span << 1 | low`, sends bins `low` to `low + span` left. Bin 0 holds missing values, so `low` is 0
  if they go left and 1 otherwise.
- A negative rule is `~offset` into the tree's uint32 `category_bitsets`, with a bit set for each bin that goes left.

A child is the index of a later split, or `~leaf`. All indices and offsets are relative to the start of their tree.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numba import uint32, uint64

from dask_ensembles.features.binned_rows import LAYOUT_N_BINS, LAYOUT_UNORDERED
from dask_ensembles.numerics.jit import compile_subroutine

SPLIT_FEATURE, SPLIT_RULE, SPLIT_LEFT, SPLIT_RIGHT = range(4)  # the columns of `splits`
START_SPLIT, START_LEAF, START_BITSET = range(3)  # the columns of `starts`
CHUNK_BYTES = 2**23
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@compile_subroutine
def encode_threshold_rule(last_left: int, first_right: int, missing_goes_left: bool) -> int:
    """Return the rule for a threshold midway through the empty bins between `last_left` and `first_right`."""
    if last_left == 0:
        return 0
    low = 0 if missing_goes_left else 1
    return ((last_left + first_right - 1) // 2 - low) << 1 | low


@compile_subroutine
def count_bitset_words(n_bins: int) -> int:
    """Return the number of uint32 words in a bitset of `n_bins` bits."""
    return (n_bins + 31) // 32


def count_max_bitset_words(layout: np.ndarray) -> int:
    """Return the number of uint32 words in the largest bitset of any unordered feature."""
    return -(-int((layout[:, LAYOUT_N_BINS] * layout[:, LAYOUT_UNORDERED]).max()) // 32)


@compile_subroutine
def write_category_bitset(
    bitset: np.ndarray, n_bins: int, bins: np.ndarray, start: int, stop: int, go_left: bool
) -> None:
    """Fill the uint32 `bitset` so that `bins[start:stop]` go left if `go_left`, and all other bins the opposite way."""
    for i in range(count_bitset_words(n_bins)):
        bitset[i] = 0 if go_left else 0xFFFFFFFF
    for i in range(start, stop):
        bitset[bins[i] >> 5] ^= 1 << (bins[i] & 31)


@compile_subroutine
def is_in_bin_range(value: int, rule: int) -> bool:
    """Return whether a threshold rule sends bin `value` left."""
    return bool(uint32(uint32(value) - uint32(rule & 1)) <= uint32(rule >> 1))


@compile_subroutine
def is_in_bitset(value: int, rule: int, bitsets: np.ndarray) -> bool:
    """Return whether a bitset rule sends bin `value` left."""
    return bool(bitsets[uint64(~rule) + (uint64(value) >> uint64(5))] >> (uint64(value) & uint64(31)) & uint64(1) != 0)


@compile_subroutine
def goes_left(value: int, rule: int, category_bitsets: np.ndarray) -> bool:
    """Return whether a rule of either type sends bin `value` left."""
    return is_in_bin_range(value, rule) if rule >= 0 else is_in_bitset(value, rule, category_bitsets)


class Trees(NamedTuple):
    """Consecutive trees, with their arrays concatenated."""

    starts: np.ndarray  # (n_trees + 1, 3) int64, each tree's offsets into the other arrays
    splits: np.ndarray  # (n_splits, 4) int32; a tree's first is its root, and a tree of one leaf has none
    gains: np.ndarray  # (n_splits,) float32, the loss reduction of each split
    category_bitsets: np.ndarray  # (n_words,) uint32
    values: np.ndarray  # (n_leaves, width) float64, or float32 if the width is above 1
    leaf_weights: np.ndarray  # (n_leaves,) float32, the total weight of the training rows in each leaf

    @classmethod
    def build_single_tree(
        cls, splits: np.ndarray, gains: np.ndarray, bitsets: np.ndarray, values: np.ndarray, leaf_weights: np.ndarray
    ) -> Trees:
        """Build one tree from arrays of any numeric dtype."""
        starts = np.array([[0, 0, 0], [len(splits), len(values), len(bitsets)]], np.int64)
        return cls.build_from_arrays(starts, splits, gains, bitsets, values, leaf_weights)

    @classmethod
    def build_from_arrays(cls, *arrays: np.ndarray) -> Trees:
        """Build trees from one array per field, converting all but `starts` to the field's dtype."""
        starts, splits, gains, category_bitsets, values, leaf_weights = arrays
        return cls(
            starts,
            splits.astype(np.int32),
            np.minimum(gains, _FLOAT32_MAX).astype(np.float32),
            category_bitsets.astype(np.uint32),
            values.astype(np.float64 if values.shape[1] == 1 else np.float32),
            np.minimum(leaf_weights, _FLOAT32_MAX).astype(np.float32),
        )

    @classmethod
    def concatenate_trees(cls, chunks: Sequence[Trees]) -> Trees:
        """Concatenate `chunks`. A single chunk is returned without a copy."""
        if len(chunks) == 1:
            return chunks[0]
        starts, *fields = zip(*chunks, strict=True)
        sizes = np.concatenate([np.zeros((1, 3), np.int64), *(np.diff(array, axis=0) for array in starts)])
        return cls(np.cumsum(sizes, axis=0), *map(np.concatenate, fields))

    @property
    def n_trees(self) -> int:
        return len(self.starts) - 1

    @property
    def n_bytes(self) -> int:
        return sum(array.nbytes for array in self)

    def slice_trees(self, start: int, stop: int) -> Trees:
        """Return a view of trees `start` to `stop`."""
        splits, leaves, words = (slice(*bounds) for bounds in zip(self.starts[start], self.starts[stop], strict=True))
        starts = self.starts[start : stop + 1] - self.starts[start]
        arrays = self.splits[splits], self.gains[splits], self.category_bitsets[words], self.values[leaves]
        return Trees(starts, *arrays, self.leaf_weights[leaves])

    def validate_structure(self, layout: np.ndarray, width: int) -> None:
        """Raise ValueError unless every index is in range and every path ends in a leaf. Kernels check neither."""
        dtypes = [np.int64, np.int32, np.float32, np.uint32, np.float64 if width == 1 else np.float32, np.float32]
        n_splits, n_leaves, n_words = self.starts[-1]
        shapes = [(len(self.starts), 3), (n_splits, 4), (n_splits,), (n_words,), (n_leaves, width), (n_leaves,)]
        _require_all([array.dtype for array in self] == dtypes and [array.shape for array in self] == shapes, "arrays")
        sizes = np.diff(self.starts, axis=0)
        _require_all(not self.starts[0].any() and (self.starts >= 0).all() and (sizes >= 0).all(), "sizes")
        _require_all(sizes[:, START_LEAF] == sizes[:, START_SPLIT] + 1, "sizes")
        features, rules = self.splits[:, SPLIT_FEATURE], self.splits[:, SPLIT_RULE]
        _require_all((features >= 0) & (features < len(layout)), "features")
        tree = np.repeat(np.arange(self.n_trees), sizes[:, START_SPLIT])
        index, count = np.arange(n_splits) - self.starts[tree, START_SPLIT], sizes[tree, START_SPLIT]
        for child in (self.splits[:, SPLIT_LEFT], self.splits[:, SPLIT_RIGHT]):
            _require_all(np.where(child < 0, ~child <= count, (child > index) & (child < count)), "children")
        bitset_ends = ~rules + (layout[features, LAYOUT_N_BINS] + 31) // 32
        _require_all((rules >= 0) | (bitset_ends <= sizes[tree, START_BITSET]), "rules")
        _require_all(np.isfinite(self.values), "leaves")


def _require_all(condition: bool | np.bool_ | np.ndarray, subject: str) -> None:
    if not np.all(condition):
        raise ValueError(f"its trees have invalid {subject}")


class TreeChunkBuilder:
    """Concatenates trees into chunks, for fast prediction. CHUNK_BYTES bounds what is copied or sent at once."""

    def __init__(self, chunks: Iterable[Trees] = ()) -> None:
        self.n_trees = self.n_bytes = self._free_bytes = 0
        self._groups: list[list[Trees]] = []
        for chunk in chunks:
            self.append(chunk)

    def append(self, chunk: Trees) -> None:
        """Add trees to the last group, or concatenate that group and start another if they do not fit."""
        if not self._groups or chunk.n_bytes > self._free_bytes:
            self._groups[-1:] = [[Trees.concatenate_trees(group)] for group in self._groups[-1:]]
            self._groups.append([])
            self._free_bytes = CHUNK_BYTES
        self._groups[-1].append(chunk)
        self._free_bytes -= chunk.n_bytes
        self.n_trees += chunk.n_trees
        self.n_bytes += chunk.n_bytes

    def build_chunks(self) -> list[Trees]:
        """Return all trees appended so far."""
        return [Trees.concatenate_trees(group) for group in self._groups]


def take_first_trees(chunks: Iterable[Trees], n_trees: int) -> list[Trees]:
    """Return views of the first `n_trees` trees in `chunks`."""
    prefix = []
    for chunk in chunks:
        if n_trees > 0:
            prefix.append(chunk.slice_trees(0, min(n_trees, chunk.n_trees)))
        n_trees -= chunk.n_trees
    return prefix
