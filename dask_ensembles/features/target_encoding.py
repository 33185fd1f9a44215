"""Fitted target encodings: features looked up by the categories of one or more features, such as the mean target.

`packed_bins` and `layout` are defined in `binned_rows`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import uint32, uint64

from dask_ensembles.features.binned_rows import LAYOUT_MASK, LAYOUT_N_BINS, LAYOUT_SHIFT, LAYOUT_WORD
from dask_ensembles.numerics.jit import compile_kernel, make_readonly


@compile_kernel
def _hash_bins(packed_bins: np.ndarray, source_layout: np.ndarray, keys: np.ndarray) -> None:
    """Mix the bins of each feature in `source_layout` (n_sources, 6) into `keys` (n_rows,) uint32."""
    for field in source_layout:
        words, shift, mask = packed_bins[field[LAYOUT_WORD]], uint32(field[LAYOUT_SHIFT]), uint32(field[LAYOUT_MASK])
        bin_count = uint32(field[LAYOUT_N_BINS])
        for row in range(keys.size):
            bin_index = uint32(words[row] >> shift & mask)
            bin_index = bin_index if bin_index < bin_count else uint32(0)
            key = uint32(uint32(keys[row] + bin_index + 1) * uint32(0x9E3779B1))
            keys[row] = uint32((key ^ key >> uint32(15)) * uint32(0x85EBCA6B))


def hash_categories(
    packed_bins: np.ndarray, layout: np.ndarray, sources: Sequence[int], bin_counts: Sequence[int] = ()
) -> np.ndarray:
    """Return a uint32 hash of each row's bins of the features `sources`. Bins >= `bin_counts` count as missing."""
    keys, source_layout = np.zeros(packed_bins.shape[1], np.uint32), layout[list(sources)]
    if bin_counts:
        source_layout[:, LAYOUT_N_BINS] = bin_counts
    _hash_bins(make_readonly(packed_bins), source_layout, keys)
    return keys


@compile_kernel
def _search_keys(
    known: np.ndarray, search_starts: np.ndarray, shift: int, keys: np.ndarray, indices: np.ndarray
) -> None:
    """Write the index in sorted `known` of each of `keys` to `indices` (n_rows,) int64, or `known.size` if absent.

    Keys are uint32. `search_starts[key >> shift]` (int32) is a lower bound of a key's index.
    """
    for row in range(keys.size):
        index = search_starts[uint64(keys[row]) >> uint64(shift)]
        while index < known.size and known[uint64(index)] < keys[row]:
            index += 1
        indices[row] = index if index < known.size and known[uint64(index)] == keys[row] else known.size


@dataclass(frozen=True, eq=False)
class TargetEncoding:
    """A lookup table from the hashed categories of `sources` to the bins of one or more derived features."""

    sources: tuple[int, ...]  # indices in `Schema.features`
    keys: np.ndarray  # (n_keys,) uint32, ascending
    bins: np.ndarray  # (n_derived, n_keys + 1) uint8; the last column is for keys unseen in training
    n_bins: np.ndarray  # (n_derived,)
    fingerprint: str  # equal for encodings that were fitted on the same rows in the same order
    source_bin_counts: tuple[int, ...] = ()  # when it was fitted; empty unless a warm start has added categories

    @functools.cached_property
    def _search_index(self) -> tuple[np.ndarray, int]:
        """The index of the first key with each value of the high bits, and the shift that extracts those bits."""
        shift = 32 - len(self.keys).bit_length()
        return np.searchsorted(self.keys, np.arange(0, 2**32, 2**shift)).astype(np.int32), shift

    def find_key_indices(self, packed_bins: np.ndarray, layout: np.ndarray) -> np.ndarray:
        """Return each row's column index in `bins`."""
        indices, (search_starts, shift) = np.empty(packed_bins.shape[1], np.int64), self._search_index
        row_keys = hash_categories(packed_bins, layout, self.sources, self.source_bin_counts)
        _search_keys(make_readonly(self.keys), make_readonly(search_starts), shift, row_keys, indices)
        return indices


def append_target_encodings(
    packed_bins: np.ndarray, layout: np.ndarray, encodings: Sequence[TargetEncoding]
) -> np.ndarray:
    """Return `packed_bins` with the features of `encodings` appended, for rows that they were not fitted on."""
    derived = [encoding.bins[:, encoding.find_key_indices(packed_bins, layout)] for encoding in encodings]
    return append_features(packed_bins, derived) if derived else packed_bins


def append_features(packed_bins: np.ndarray, derived: Sequence[np.ndarray]) -> np.ndarray:
    """Return a copy of `packed_bins` with `derived`, uint8 arrays of shape (n_derived, n_rows), in further words."""
    features = [feature_bins for bins in derived for feature_bins in bins]
    extended = np.zeros((len(packed_bins) + -(-len(features) // 4), packed_bins.shape[1]), "<u4")
    extended[: len(packed_bins)] = packed_bins
    as_bytes = extended[len(packed_bins) :, :, None].view(np.uint8)
    for i, feature_bins in enumerate(features):
        as_bytes[i // 4, :, i % 4] = feature_bins
    return extended
