"""Total weight by value, in bounded memory and independent of how the rows are batched.

Keys are int64 and ascend with the values. Up to `max_keys` rows are stored exactly. More are summed into bins: each
octave (the keys that share their top 12 bits, as floats with one exponent do) gets a bin for every key in its range,
after enough low bits are dropped from all keys. Weights are split into integer limbs, so their sums are exact.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numba import uint64

from dask_ensembles.numerics.jit import compile_kernel, make_readonly

MAX_KEYS = 2**15
_LIMB_BITS, _OCTAVE_BITS, _OCTAVES = 26, 52, 4096
_HALF_BITS = int(np.float64(0.5).view(np.int64))


@dataclass(frozen=True)
class WeightedSketch:
    """A mergeable histogram of weights by int64 key."""

    row_count: int
    max_keys: int
    shift: int  # low bits dropped from the keys
    entries: np.ndarray  # keys; ascending and unique if row_count > max_keys
    limbs: dict[int, np.ndarray]  # by power, each entry's weight in units of 2 ** (power * _LIMB_BITS)

    @classmethod
    def build_from_keys(cls, keys: np.ndarray, weights: np.ndarray | None, max_keys: int = MAX_KEYS) -> WeightedSketch:
        """Accumulate `keys` of shape (n_rows,). Without `weights`, each has weight 1."""
        limbs = {0: np.ones(len(keys), np.int32)} if weights is None else _split_into_limbs(weights)
        return cls(len(keys), max_keys, 0, keys, limbs)._compress_entries()

    def __add__(self, other: WeightedSketch) -> WeightedSketch:
        shift = max(self.shift, other.shift)
        entries = np.concatenate([sketch.entries >> (shift - sketch.shift) for sketch in (self, other)])
        limbs = {
            power: np.concatenate([self._get_limb(power), other._get_limb(power)])
            for power in self.limbs.keys() | other.limbs.keys()
        }
        row_count = self.row_count + other.row_count
        return WeightedSketch(row_count, self.max_keys, shift, entries, limbs)._compress_entries()

    def _get_limb(self, power: int) -> np.ndarray:
        return self.limbs[power] if power in self.limbs else np.zeros(len(self.entries), np.int32)

    def _compress_entries(self) -> WeightedSketch:
        if self.row_count <= self.max_keys:
            return self
        indices = np.empty(len(self.entries), np.uint32)
        octave_bits = _OCTAVE_BITS - self.shift
        dropped_bits, keys = _assign_bins(make_readonly(self.entries), octave_bits, self.max_keys, indices)
        return self._merge_entries(self.shift + dropped_bits, keys, indices)

    def _merge_entries(self, shift: int, keys: np.ndarray, indices: np.ndarray) -> WeightedSketch:
        """Return a sketch of `keys`, where entry `i` is added to `keys[indices[i]]`."""
        limbs = {power: _sum_by_index(indices, make_readonly(limb), len(keys)) for power, limb in self.limbs.items()}
        return WeightedSketch(self.row_count, self.max_keys, shift, keys, limbs)

    @cached_property
    def _deduplicated(self) -> WeightedSketch:
        if self.row_count > self.max_keys:
            return self
        keys, indices = np.unique(self.entries, return_inverse=True)
        return self._merge_entries(0, keys, indices.astype(np.uint32))

    @property
    def keys(self) -> np.ndarray:
        """The unique keys in ascending order, without their low `shift` bits."""
        return self._deduplicated.entries

    @cached_property
    def weights(self) -> np.ndarray:
        """The total weight of each of `keys`."""
        scaled = (limb * 2.0 ** (power * _LIMB_BITS) for power, limb in sorted(self._deduplicated.limbs.items()))
        return sum(scaled, np.zeros(len(self.keys)))

    def compute_median_deviation(self) -> tuple[float, float]:
        """Return the mean absolute deviation from the median and its error bound, for keys from `encode_numbers`."""
        if not self.weights.any():
            return math.nan, 0.0
        first_keys = self.keys << self.shift
        low, high = (_flip_negatives(keys).view(np.float64) for keys in (first_keys, first_keys | 2**self.shift - 1))
        fractions, midpoints = self.weights / self.weights.sum(), low + (high - low) / 2
        median = midpoints[np.searchsorted(np.cumsum(fractions), 0.5)]
        return float((fractions * np.abs(midpoints - median)).sum()), float((fractions * (high - low)).sum()) / 2


@compile_kernel
def _assign_bins(keys: np.ndarray, octave_bits: int, max_keys: int, indices: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the number of bits to drop from `keys`, int64 (n,), and the remaining unique keys.

    Write the index of each key among the unique keys to `indices`, uint32 (n,).
    """
    low, high = np.full(_OCTAVES, 2**63 - 1), np.full(_OCTAVES, -(2**63))
    for key in keys:
        slot = uint64((key >> octave_bits) + _OCTAVES // 2)
        if key < low[slot]:
            low[slot] = key
        if key > high[slot]:
            high[slot] = key
    occupied, dropped = np.flatnonzero(low <= high), 0
    while dropped < octave_bits and ((high[occupied] >> dropped) - (low[occupied] >> dropped) + 1).sum() > max_keys:
        dropped += 1
    offsets, bin_count = np.empty(_OCTAVES, np.int64), 0
    for octave in occupied:
        offsets[octave] = (low[octave] >> dropped) - bin_count
        bin_count = (high[octave] >> dropped) - offsets[octave] + 1
    ranks, unique_keys, unique_count = np.zeros(bin_count, np.uint32), np.empty(bin_count, np.int64), 0
    for i in range(keys.size):
        indices[i] = (keys[i] >> dropped) - offsets[uint64((keys[i] >> octave_bits) + _OCTAVES // 2)]
        ranks[indices[i]] = 1
    for octave in occupied:
        for key in range(low[octave] >> dropped, (high[octave] >> dropped) + 1):
            index = uint64(key - offsets[octave])
            unique_keys[unique_count], is_filled, ranks[index] = key, ranks[index], unique_count
            unique_count += is_filled
    for i in range(keys.size):
        indices[i] = ranks[indices[i]]
    return dropped, unique_keys[:unique_count]


@compile_kernel
def _sum_by_index(indices: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Return the int64 sums (size,) of integer `values` (n,) by uint32 `indices` (n,)."""
    sums = np.zeros(size, np.int64)
    for i in range(indices.size):
        sums[indices[i]] += values[i]
    return sums


def _split_into_limbs(weights: np.ndarray) -> dict[int, np.ndarray]:
    """Return the base 2 ** _LIMB_BITS digits of `weights`, by power."""
    power, limbs = (math.frexp(weights.max(initial=0))[1] - 1) // _LIMB_BITS, dict[int, np.ndarray]()
    remainders = np.ldexp(weights, -power * _LIMB_BITS, dtype=np.float64)
    while _extract_limb(remainders, limbs.setdefault(power, np.empty(len(remainders), np.int32))):
        power -= 1
    return limbs


@compile_kernel
def _extract_limb(remainders: np.ndarray, limb: np.ndarray) -> int:
    """Move the integer parts of `remainders`, float64 (n,), to `limb`, int32 (n,), and scale up the fractional parts.

    Return how many of those are non-zero.
    """
    count = 0
    for i in range(remainders.size):
        limb[i] = integer = np.int32(remainders[i])
        remainders[i] = (remainders[i] - integer) * 2.0**_LIMB_BITS
        count += remainders[i] != 0
    return count


def encode_numbers(numbers: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort like `numbers`. Adding 0.0 gives -0.0 the key of 0.0."""
    return _flip_negatives((np.asarray(numbers, np.float64) + 0.0).view(np.int64))


def _flip_negatives(bits: np.ndarray) -> np.ndarray:
    return np.asarray(bits ^ (bits >> 63 & 2**63 - 1))


def encode_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return keys that have the same resolution near 1 as near 0."""
    from_half = _HALF_BITS - np.abs(np.minimum(probabilities, 1 - probabilities), dtype=np.float64).view(np.int64)
    return np.asarray(from_half * (2 * (probabilities > 0.5).view(np.int8) - 1))


def decode_probabilities(keys: np.ndarray) -> np.ndarray:
    """Invert `encode_probabilities`."""
    tails: np.ndarray = np.maximum(_HALF_BITS - np.abs(keys), 0).view(np.float64)
    return np.where(keys > 0, 1 - tails, tails)
