"""The kernel that adds the rows of a block group to packed histograms.

- `pairs` (n, 2) int64: the fixed-point gradient and the packed hessian and count of each gathered row.
- `histogram` (n_bins, 2) int64: the sums of one node's pairs. Some subroutines take it, or `pairs`, flattened.
- `joint` (4 * JOINT_BINS, 2) int64: a histogram for each field of a word, for fields that several features share.
- A segment is a slice of one block's row order that belongs to one node.

`row_partition` defines `table`, whose rows are called `block`; `histogram_layout` defines `passes` and `members`.
"""

import numpy as np
from numba import uint64

from dask_ensembles.boosting.grower.fixed_point import COUNT_BITS
from dask_ensembles.boosting.grower.histogram_layout import (
    JOINT,
    MEMBER_JOINT_FIELD,
    MEMBER_JOINT_SPAN,
    MEMBER_JOINT_STRIDE,
    MEMBER_OFFSET,
    MEMBER_SIZE,
    PASS_FIRST_MEMBER,
    PASS_MASK,
    PASS_N_FIELDS,
    PASS_SHIFTS,
    PASS_STOP_MEMBER,
    PASS_TARGETS,
    PASS_WORD,
)
from dask_ensembles.boosting.grower.row_partition import (
    GROUP_GRADIENTS,
    GROUP_NODE_RANGES,
    GROUP_PACKED_BINS,
    GROUP_ROW_ORDER,
    GROUP_SHAPE,
    GROUP_SPARSE_ENTRIES,
    GROUP_SPARSE_STARTS,
)
from dask_ensembles.numerics.intrinsics import add_pair_to_bins, prefetch_address, view_array_at_address
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine

MIN_PREFETCH_ROWS = 32  # a node with fewer rows touches too few bins to prefetch them
TILE_ROWS = 512
_SEGMENT_SLOT, _SEGMENT_BLOCK, _SEGMENT_START, _SEGMENT_STOP = range(4)  # columns of `segments`
JOINT_BINS = 256  # per field


@compile_subroutine
def _add_word(word: int, pairs: np.ndarray, row: int, targets: tuple[np.ndarray, ...]) -> None:
    """Add `pairs[row]` to each of the four `targets`, at the bin that the corresponding byte of `word` holds."""
    byte = uint64(255)
    bins = word & byte, word >> uint64(8) & byte, word >> uint64(16) & byte, word >> uint64(24)
    add_pair_to_bins(pairs, row, targets, bins)


@compile_subroutine
def _add_rows(
    packed_bins: np.ndarray,
    rows: np.ndarray,
    pairs: np.ndarray,
    word_pass: np.ndarray,
    targets: tuple[np.ndarray, ...],
    prefetch_at: int,
    stride: int,
) -> None:
    """Add the `pairs` of `rows` (n,) uint16 to one target per field of the word `packed_bins` (n_rows,) uint32.

    Prefetch from the address `prefetch_at`, advancing `stride` bytes per row, or by row index if `stride` is 0.
    """
    n_fields, last = word_pass[PASS_N_FIELDS], uint64(rows.size - 1)
    if n_fields == 4 and rows[0] + last == rows[last]:
        words = packed_bins[rows[0] :]
        for j in range(uint64(rows.size)):
            _add_word(uint64(words[j]), pairs, j, targets)
        return
    # Load each word one row early, so that the load does not wait for the histogram stores.
    word, row_bytes = uint64(packed_bins[rows[0]]), 0 if stride else 4
    if n_fields == 4:
        for j in range(last):
            row = rows[j + uint64(1)]
            prefetch_address(prefetch_at + row_bytes * row)
            current, word, prefetch_at = word, uint64(packed_bins[row]), prefetch_at + stride
            _add_word(current, pairs, j, targets)
        _add_word(word, pairs, last, targets)
        return
    mask = uint64(word_pass[PASS_MASK])
    shifts = (uint64(word_pass[PASS_SHIFTS]), uint64(word_pass[PASS_SHIFTS + 1]), uint64(word_pass[PASS_SHIFTS + 2]))
    for j in range(uint64(rows.size)):
        row = rows[min(j + uint64(1), last)]
        prefetch_address(prefetch_at + row_bytes * row)
        current, word, prefetch_at = word, uint64(packed_bins[row]), prefetch_at + stride
        add_pair_to_bins(pairs, j, (targets[0],), (current >> shifts[0] & mask,))
        if n_fields > 1:
            add_pair_to_bins(pairs, j, (targets[1],), (current >> shifts[1] & mask,))
        if n_fields > 2:
            add_pair_to_bins(pairs, j, (targets[2],), (current >> shifts[2] & mask,))


@compile_subroutine
def _add_sparse_entries(
    block: np.ndarray, rows: np.ndarray, pairs: np.ndarray, offsets: np.ndarray, histogram: np.ndarray
) -> None:
    """Add the `pairs` of `rows` to the bins of their sparse entries, and to the node total in the last bin."""
    starts = view_array_at_address(block[GROUP_SPARSE_STARTS], np.uint32)
    entries = view_array_at_address(block[GROUP_SPARSE_ENTRIES], np.uint32)
    for j in range(uint64(rows.size)):
        add_pair_to_bins(pairs, j, (histogram,), (uint64(len(histogram) - 1),))
        for k in range(starts[rows[j]], starts[rows[j] + uint64(1)]):
            entry = entries[uint64(k)]
            add_pair_to_bins(pairs, j, (histogram,), (uint64(offsets[uint64(entry >> 8)] + (entry & 255)),))


@compile_subroutine
def _gather_gradients(
    block: np.ndarray, start: int, stop: int, scales: np.ndarray, tile: np.ndarray, pairs: np.ndarray
) -> None:
    """Convert the derivatives of the rows `order[start:stop]` to fixed point, into the flat `pairs`.

    The gather into `tile` (TILE_ROWS,) uint64 is a separate loop, so that the conversion vectorizes.
    """
    tree = start // block[GROUP_SHAPE, 0]
    derivatives = view_array_at_address(block[GROUP_GRADIENTS], np.uint64)
    order = view_array_at_address(block[GROUP_ROW_ORDER], np.uint16)
    tree_derivatives, gradient_scale, hessian_scale = (
        derivatives[tree * block[GROUP_SHAPE, 0] :],
        scales[tree, 0],
        scales[tree, 1],
    )
    for first in range(start, stop, TILE_ROWS):
        rows, out = order[first : min(first + TILE_ROWS, stop)], pairs[2 * (first - start) :]
        for j in range(uint64(rows.size)):
            tile[j] = tree_derivatives[rows[j]]
        for j in range(rows.size):
            gradient, hessian = np.uint32(tile[j]).view(np.float32), np.uint32(tile[j] >> 32).view(np.float32)
            scaled = np.int64(hessian * hessian_scale)
            out[2 * j], out[2 * j + 1] = np.int64(gradient * gradient_scale), (scaled + (scaled == 0)) << COUNT_BITS | 1


@compile_subroutine
def _fill_zeros(array: np.ndarray) -> None:
    for i in range(uint64(array.size)):
        array[i] = 0


@compile_subroutine
def _prepare_bins(
    members: np.ndarray, histogram: np.ndarray, joint: np.ndarray, needs_clear: bool, should_prefetch: bool
) -> None:
    """Zero or prefetch the bins of a pass's `members`, and zero their joint fields. The histograms are flat.

    A sequential prefetch is far faster than one cache miss at a time.
    """
    cleared_field = -1
    for member in members:
        bins = histogram[2 * member[MEMBER_OFFSET] : 2 * (member[MEMBER_OFFSET] + member[MEMBER_SIZE])]
        if needs_clear:
            _fill_zeros(bins)
        elif should_prefetch:
            for line in range(0, 8 * bins.size, 64):
                prefetch_address(np.int64(bins.ctypes.data) + line)
        if member[MEMBER_JOINT_FIELD] not in (-1, cleared_field):
            cleared_field = member[MEMBER_JOINT_FIELD]
            _fill_zeros(joint[2 * JOINT_BINS * cleared_field :][: 2 * member[MEMBER_JOINT_SPAN]])


@compile_subroutine
def _marginalize_joint(joint: np.ndarray, members: np.ndarray, histogram: np.ndarray) -> None:
    """Add the marginals of the `joint` histograms to the bins of their `members`. The histograms are flat."""
    for member in members:
        source = joint[2 * JOINT_BINS * member[MEMBER_JOINT_FIELD] :]
        bins = histogram[2 * member[MEMBER_OFFSET] :]
        i = uint64(0)
        while member[MEMBER_JOINT_FIELD] >= 0 and i < uint64(2 * member[MEMBER_JOINT_SPAN]):
            for bin_index in range(member[MEMBER_SIZE]):
                gradient = hessian = 0
                for _ in range(member[MEMBER_JOINT_STRIDE]):
                    gradient, hessian = gradient + source[i], hessian + source[i + uint64(1)]
                    i += uint64(2)
                bins[2 * bin_index] += gradient
                bins[2 * bin_index + 1] += hessian


@compile_kernel
def accumulate_histograms(
    table: np.ndarray,
    nodes: np.ndarray,
    scales: np.ndarray,
    passes: np.ndarray,
    members: np.ndarray,
    entry_offsets: np.ndarray,
    pairs: np.ndarray,
    packed: np.ndarray,
    needs_clear: bool,
) -> int:
    """Add the rows of `nodes` (n_nodes,) int64 to `packed` (n_nodes, n_bins, 2) int64. Return the largest row count.

    Each iteration gathers as many rows as `pairs` holds, then adds them by word, node and block, so that few bins are
    in use at a time. `scales` is (n_trees, 2) float64. If `needs_clear`, `packed` is uninitialized.
    """
    n_blocks, flat_pairs, flat = len(table), pairs.reshape(-1), packed.reshape(len(packed), -1)
    segments, prefetch_at = np.empty((nodes.size * n_blocks, 4), np.int64), np.empty(n_blocks, np.int64)
    tile, flat_joint = np.empty(TILE_ROWS, np.uint64), np.empty(8 * JOINT_BINS, np.int64)
    joint, n_rows = flat_joint.reshape(-1, 2), 0
    for block in range(n_blocks):
        n_rows += table[block, GROUP_SHAPE, 0]
    slot = block = n_done = node_rows = max_node_rows = 0
    while slot < nodes.size:
        n_segments = n_gathered = 0
        first_to_clear = nodes.size if not needs_clear or entry_offsets.size else slot + (block + n_done > 0)
        while slot < nodes.size and n_gathered < len(pairs):
            if needs_clear and entry_offsets.size and block + n_done == 0:
                _fill_zeros(flat[slot])
            ranges = view_array_at_address(table[block, GROUP_NODE_RANGES], np.int32)
            start, end = ranges[2 * nodes[slot]] + n_done, ranges[2 * nodes[slot] + 1]
            stop = min(end, start + len(pairs) - n_gathered)
            if start < stop:
                _gather_gradients(table[block], start, stop, scales, tile, flat_pairs[2 * n_gathered :])
            segments[n_segments, _SEGMENT_SLOT], segments[n_segments, _SEGMENT_BLOCK] = slot, block
            segments[n_segments, _SEGMENT_START], segments[n_segments, _SEGMENT_STOP] = start, stop
            n_segments, n_gathered, node_rows = n_segments + 1, n_gathered + stop - start, node_rows + stop - start
            block, n_done = (block + 1, 0) if stop == end else (block, n_done + stop - start)
            if block == n_blocks:
                slot, block, node_rows, max_node_rows = slot + 1, 0, 0, max(max_node_rows, node_rows)
        # A node's rows are scattered, so prefetch the next word: sequentially, if most cache lines will be needed.
        stride = -(-4 * n_rows // n_gathered) if 16 * n_gathered > n_rows else 0
        for word_pass in passes:
            position, pass_members = 0, members[word_pass[PASS_FIRST_MEMBER] : word_pass[PASS_STOP_MEMBER]]
            for b in range(n_blocks):
                prefetch_at[b] = (
                    table[b, GROUP_PACKED_BINS, 0] + (word_pass[PASS_WORD] + 1) * 4 * table[b, GROUP_SHAPE, 0]
                )
            for s in range(n_segments):
                out_slot, source, size = (
                    segments[s, _SEGMENT_SLOT],
                    table[segments[s, _SEGMENT_BLOCK]],
                    segments[s, _SEGMENT_STOP] - segments[s, _SEGMENT_START],
                )
                histogram = packed[out_slot]
                if s == 0 or out_slot != segments[s - 1, _SEGMENT_SLOT]:
                    should_prefetch = size * n_blocks >= MIN_PREFETCH_ROWS
                    _prepare_bins(pass_members, flat[out_slot], flat_joint, out_slot >= first_to_clear, should_prefetch)
                if size:
                    targets = (
                        joint if word_pass[PASS_TARGETS] == JOINT else histogram[word_pass[PASS_TARGETS] :],
                        joint[JOINT_BINS:]
                        if word_pass[PASS_TARGETS + 1] == JOINT
                        else histogram[word_pass[PASS_TARGETS + 1] :],
                        joint[2 * JOINT_BINS :]
                        if word_pass[PASS_TARGETS + 2] == JOINT
                        else histogram[word_pass[PASS_TARGETS + 2] :],
                        joint[3 * JOINT_BINS :]
                        if word_pass[PASS_TARGETS + 3] == JOINT
                        else histogram[word_pass[PASS_TARGETS + 3] :],
                    )
                    packed_bins = view_array_at_address(source[GROUP_PACKED_BINS], np.uint32)[
                        word_pass[PASS_WORD] * source[GROUP_SHAPE, 0] :
                    ]
                    rows = view_array_at_address(source[GROUP_ROW_ORDER], np.uint16)[
                        segments[s, _SEGMENT_START] : segments[s, _SEGMENT_STOP]
                    ]
                    _add_rows(
                        packed_bins,
                        rows,
                        pairs[position:],
                        word_pass,
                        targets,
                        prefetch_at[segments[s, _SEGMENT_BLOCK]],
                        stride,
                    )
                    prefetch_at[segments[s, _SEGMENT_BLOCK]] += stride * size
                    position += size
                if s == n_segments - 1 or out_slot != segments[s + 1, _SEGMENT_SLOT]:
                    _marginalize_joint(flat_joint, pass_members, flat[out_slot])
        position = 0
        for segment in segments[: n_segments if entry_offsets.size else 0]:
            rows = view_array_at_address(table[segment[_SEGMENT_BLOCK], GROUP_ROW_ORDER], np.uint16)[
                segment[_SEGMENT_START] : segment[_SEGMENT_STOP]
            ]
            _add_sparse_entries(
                table[segment[_SEGMENT_BLOCK]], rows, pairs[position:], entry_offsets, packed[segment[_SEGMENT_SLOT]]
            )
            position += rows.size
    return max_node_rows
