"""A tree's sample: the distinct rows of its bootstrap, gathered from the blocks in data order.

- `packed_bins` (n_rows, n_words) uint32 is row-major, unlike a block's, because a node's rows are scattered.
- `records` (n_rows,) has the dtype RECORD, and the grower sorts it by node. `row` indexes `packed_bins`. In
  classification, `target` is the class index.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import uint64

from dask_ensembles.forest.bootstrap import BlockSampler, Bootstrap, BootstrapConfig
from dask_ensembles.numerics.buffers import allocate_pooled
from dask_ensembles.numerics.jit import compile_kernel, make_readonly
from dask_ensembles.numerics.simd import VECTOR_BYTES
from dask_ensembles.training_data.blocks import Block

RECORD = np.dtype([("row", np.uint32), ("weight", np.float32), ("target", np.float64)], align=True)


class TreeSample(NamedTuple):
    """The binned rows of a tree's sample, or of one chunk of it, with their weights and targets."""

    packed_bins: np.ndarray
    records: np.ndarray

    @classmethod
    def allocate_rows(cls, n_rows: int, n_words: int) -> TreeSample:
        """Allocate an uninitialized sample, padded because a vector load may read past the last row."""
        padded = allocate_pooled((n_rows + VECTOR_BYTES // 4, n_words), np.uint32)
        return cls(padded[:n_rows], allocate_pooled((n_rows,), RECORD))


@compile_kernel
def _list_drawn_rows(multiplicities: np.ndarray, codes: np.ndarray, factors: np.ndarray, rows: np.ndarray) -> int:
    """Scale `multiplicities` (n,) by `factors[codes]`, list the positive ones in `rows` uint16, return their count."""
    n_drawn: int = uint64(0)
    for row in range(multiplicities.size):
        multiplicities[row] *= factors[uint64(codes[row])]
        rows[n_drawn] = row
        n_drawn += uint64(multiplicities[row] > 0)
    return n_drawn


@compile_kernel
def _copy_rows(
    rows: np.ndarray, packed_bins: np.ndarray, weights: np.ndarray, targets: np.ndarray, sample: TreeSample
) -> None:
    """Copy `rows` of a block into `sample`. The block's `packed_bins` is (n_words, n_block_rows) uint32."""
    for i in range(rows.size):
        record, row = sample.records[i], rows[i]
        record.row, record.weight, record.target = i, weights[row], targets[row]
        for word in range(len(packed_bins)):
            sample.packed_bins[i, word] = packed_bins[word, row]


def gather_samples(
    config: BootstrapConfig, bootstraps: Sequence[Bootstrap], weight_offsets: np.ndarray, blocks: Sequence[Block]
) -> list[list[TreeSample]]:
    """Return, for each of `bootstraps`, one chunk of sampled rows for each of a partition's `blocks`."""
    samples: list[list[TreeSample]] = [[] for _ in bootstraps]
    for i, block in enumerate(blocks):
        for next_block in blocks[i + 1 : i + 2]:
            next_block.packed_bins.prefetch_arrays()
        sampler, rows = BlockSampler(block, weight_offsets, config), np.empty(block.n_rows, np.uint16)
        packed_bins, targets = make_readonly(block.packed_bins.load_array()), make_readonly(block.targets.load_array())
        for bootstrap, chunks in zip(bootstraps, samples, strict=True):
            weights = sampler.compute_multiplicities(bootstrap)
            n_drawn = _list_drawn_rows(
                weights, make_readonly(sampler.codes), make_readonly(bootstrap.class_factors), rows
            )
            chunks.append(TreeSample.allocate_rows(n_drawn, len(packed_bins)))
            _copy_rows(rows[:n_drawn], packed_bins, weights, targets, chunks[-1])
    return samples
