"""The storage format of binned rows.

`layout` is int64 of shape (n_features, 6), with the `LAYOUT_*` constants as column indices.

`packed_bins` is uint32 of shape (n_words, n_rows). A dense feature's bin is
`packed_bins[LAYOUT_WORD, row] >> LAYOUT_SHIFT & LAYOUT_MASK`.

Sparse features are in CSR form: `entries[starts[row]:starts[row + 1]]` are uint32 values `feature << 8 | bin`. A
feature with no entry has its `LAYOUT_DEFAULT_BIN`, so mutually exclusive columns (one-hot) cost one entry per row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import uint32, uint64

from dask_ensembles.numerics.buffers import allocate_pooled
from dask_ensembles.numerics.jit import compile_kernel, make_readonly

MISSING_BIN = 0
LAYOUT_WORD, LAYOUT_SHIFT, LAYOUT_MASK, LAYOUT_N_BINS, LAYOUT_UNORDERED, LAYOUT_DEFAULT_BIN = range(6)
DENSE = -1  # the LAYOUT_DEFAULT_BIN of a dense feature
NO_ENTRIES = make_readonly(np.empty(0, np.uint32))


def build_layout(
    n_bins: np.ndarray, unordered: np.ndarray, default_bins: np.ndarray, first_word: int = 0
) -> np.ndarray:
    """Assign the dense features to 32-bit words: 8 bits each, or 16 with more than 256 bins."""
    layout = np.full((len(n_bins), 6), -1, np.int64)
    layout[:, LAYOUT_N_BINS] = n_bins
    layout[:, LAYOUT_UNORDERED] = unordered
    layout[:, LAYOUT_DEFAULT_BIN] = default_bins
    is_dense, is_wide = layout[:, LAYOUT_DEFAULT_BIN] == DENSE, layout[:, LAYOUT_N_BINS] > 256
    for features, n_bits in (np.flatnonzero(is_dense & ~is_wide), 8), (np.flatnonzero(is_dense & is_wide), 16):
        _assign_words(layout, features, n_bits, first_word)
        first_word += -(-len(features) * n_bits // 32)
    return layout


def _assign_words(layout: np.ndarray, features: np.ndarray, n_bits: int, first_word: int) -> None:
    """Give `features` consecutive bit fields of `n_bits` in `layout`, starting at `first_word`."""
    word_indices, layout[features, LAYOUT_SHIFT] = np.divmod(np.arange(len(features)) * n_bits, 32)
    layout[features, LAYOUT_WORD] = first_word + word_indices
    layout[features, LAYOUT_MASK] = 2**n_bits - 1


def count_words(layout: np.ndarray) -> int:
    """Return the number of 32-bit words per row that `layout` uses."""
    return int(layout[:, LAYOUT_WORD].max()) + 1


class BinnedRows(NamedTuple):
    """The bins of consecutive rows."""

    packed_bins: np.ndarray  # (n_words, n_rows) uint32
    starts: np.ndarray = NO_ENTRIES  # (n_rows + 1,) uint32 offsets into `entries`; empty if no feature is sparse
    entries: np.ndarray = NO_ENTRIES

    @property
    def n_rows(self) -> int:
        return int(self.packed_bins.shape[1])

    @property
    def has_sparse(self) -> bool:
        return len(self.starts) > 0

    @classmethod
    def concatenate_rows(cls, batches: Sequence[BinnedRows]) -> BinnedRows:
        """Join the rows of `batches` in order."""
        packed_bins = np.concatenate([batch.packed_bins for batch in batches], axis=1)
        if not batches[0].has_sparse:
            return cls(packed_bins)
        starts = np.cumsum(np.concatenate([[0], *(np.diff(batch.starts) for batch in batches)]), dtype=np.uint32)
        return cls(packed_bins, starts, np.concatenate([batch.entries for batch in batches]))

    def slice_rows(self, start: int, stop: int) -> BinnedRows:
        """Return the rows in [start, stop), sharing their bins."""
        if not self.has_sparse:
            return BinnedRows(self.packed_bins[:, start:stop])
        starts = self.starts[start : stop + 1]
        return BinnedRows(self.packed_bins[:, start:stop], starts - starts[0], self.entries[starts[0] : starts[-1]])

    def densify_features(self, layout: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return read-only `packed_bins` and `layout` in which at least `features` are stored densely."""
        if not self.has_sparse or (layout[features, LAYOUT_DEFAULT_BIN] == DENSE).all():
            return make_readonly(self.packed_bins), make_readonly(layout)
        features, layout = np.unique(features), layout.copy()
        is_dense = layout[features, LAYOUT_DEFAULT_BIN] == DENSE
        dense, sparse = features[is_dense], features[~is_dense]
        copied_words, layout[dense, LAYOUT_WORD] = np.unique(layout[dense, LAYOUT_WORD], return_inverse=True)
        n_copied = len(copied_words)
        _assign_words(layout, sparse, 8, n_copied)
        shifted_defaults = layout[sparse, LAYOUT_DEFAULT_BIN] << layout[sparse, LAYOUT_SHIFT]
        default_words = np.bincount(layout[sparse, LAYOUT_WORD] - n_copied, shifted_defaults).astype(np.uint32)
        packed_bins = allocate_pooled((n_copied + len(default_words), self.n_rows), np.uint32)
        packed_bins[:n_copied] = self.packed_bins[copied_words]
        packed_bins[n_copied:] = default_words[:, None]
        is_requested = np.zeros(len(layout), bool)
        is_requested[sparse] = True
        layout = make_readonly(layout)
        _scatter_entries(make_readonly(self.starts), make_readonly(self.entries), is_requested, layout, packed_bins)
        return make_readonly(packed_bins), layout


@compile_kernel
def _scatter_entries(
    starts: np.ndarray, entries: np.ndarray, is_requested: np.ndarray, layout: np.ndarray, packed_bins: np.ndarray
) -> None:
    """Overwrite default bins in `packed_bins` with the entries of the features in `is_requested` (n_features,) bool."""
    row = 0
    for i in range(entries.size):
        feature = uint64(entries[i] >> 8)
        if is_requested[feature]:
            while starts[row + 1] <= i:
                row += 1
            flipped_bits = (entries[i] & 255) ^ layout[feature, LAYOUT_DEFAULT_BIN]
            packed_bins[layout[feature, LAYOUT_WORD], row] ^= uint32(flipped_bits << layout[feature, LAYOUT_SHIFT])
