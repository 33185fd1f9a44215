"""Counter-based random numbers: a draw depends on its key and counter, not on the worker or the order of draws."""

import hashlib
from enum import StrEnum

import numpy as np
from numba import uint64

from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine


class RandomStream(StrEnum):
    """The purposes of random keys. The values are hashed, so changing one changes every seeded model."""

    FOLDS = "folds"
    BIN_EDGES = "bin edges"
    FEATURE_SUBSPACE = "subspace"
    TREE = "tree"
    BOOTSTRAP = "bootstrap"
    ROW_SAMPLING = "rows"
    TREE_FEATURES = "features of a tree"
    NODE_FEATURES = "features of a node"
    RESAMPLING = "resampling"
    VALIDATION = "validation"
    ENCODING_SAMPLE = "levels"
    ORDERING_BUCKETS = "turns"
    INSPECTION_SAMPLE = "sample to explain"
    PERMUTATION = "permutation"
    MEMBER = "member"


def make_key(seed: int, purpose: str, *position: int) -> np.uint64:
    """Return the key of the random stream for `purpose` at `position`, such as a round and a tree index."""
    digest = hashlib.blake2b(f"{seed} {purpose} {[int(p) for p in position]}".encode(), digest_size=8)
    return np.uint64(int.from_bytes(digest.digest(), "little"))


@compile_subroutine
def draw_bits(key: int, counter: int) -> int:
    """Return the `counter`-th 64 random bits of the stream `key` (SplitMix64)."""
    bits: int = uint64(key) + (uint64(counter) + uint64(1)) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    bits ^= bits >> uint64(31)
    return bits


@compile_subroutine
def draw_fraction(key: int, counter: int) -> float:
    """Return the `counter`-th uniform float in [0, 1) of the stream `key`."""
    return float(np.int64(draw_bits(key, counter) >> uint64(11))) * 2.0**-53


@compile_subroutine
def draw_below(key: int, counter: int, bound: int) -> int:
    """Return the `counter`-th uniform integer in [0, `bound`) of the stream `key`."""
    return min(np.int64(draw_fraction(key, counter) * bound), bound - 1)  # type: ignore[return-value]


@compile_kernel
def _fill_fractions(key: int, counters: np.ndarray, out: np.ndarray) -> None:
    for i in range(out.size):
        out[i] = draw_fraction(key, counters[i])


def draw_fractions(key: np.uint64, counters: np.ndarray) -> np.ndarray:
    """Return a uniform float64 in [0, 1) from the stream `key` for each of the integer `counters` (n,)."""
    out = np.empty(len(counters))
    _fill_fractions(key, counters, out)
    return out
