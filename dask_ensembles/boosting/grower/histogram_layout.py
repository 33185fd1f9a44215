"""Where each feature is stored in a row's words and in a histogram, and the passes that fill the histogram.

Features with few bins are packed into one byte (a field) as its mixed-radix digits, so that one update of a joint
histogram serves them all. If the byte has spare capacity, its top digit cycles with the row index: consecutive rows
with equal values then update different bins, instead of each waiting for the previous store.

- A packing's `layout` (n_features, 9) int64 extends the feature layout by LAYOUT_STRIDE, LAYOUT_SPAN and LAYOUT_COPIES.
  A feature's bin is `field // stride % n_bins`, and the field has `span` values.
- `passes` (n_passes, 13) int64 has a row for each word in use, with the columns PASS_*. Each field in use has a shift
  and a target: the first bin of its feature, or JOINT.
- `members` (n_members, 5) int64 has a row for each feature of each pass, with the columns MEMBER_*. MEMBER_JOINT_FIELD
  is the field whose joint histogram has the feature's bins, or -1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import uint32

from dask_ensembles.features.binned_rows import (
    DENSE,
    LAYOUT_DEFAULT_BIN,
    LAYOUT_MASK,
    LAYOUT_N_BINS,
    LAYOUT_SHIFT,
    LAYOUT_WORD,
    build_layout,
    count_words,
)
from dask_ensembles.numerics.jit import compile_kernel, make_readonly

LAYOUT_STRIDE, LAYOUT_SPAN, LAYOUT_COPIES = range(6, 9)
MAX_COPIES = 4
# The repacked words are a second copy, so they must be few, or a small fraction of the original words.
ALWAYS_PACK_WORDS, MAX_PACKED_FRACTION = 4, 0.75
DISCARD_BINS = 256  # receive the entries of all unused sparse features
JOINT = -1
PASS_WORD, PASS_MASK, PASS_N_FIELDS, PASS_FIRST_MEMBER, PASS_STOP_MEMBER, PASS_SHIFTS, PASS_TARGETS = *range(6), 9
MEMBER_OFFSET, MEMBER_SIZE, MEMBER_JOINT_FIELD, MEMBER_JOINT_STRIDE, MEMBER_JOINT_SPAN = range(5)


@dataclass(frozen=True)
class FeaturePacking:
    """The assignment of features to the bit fields from which histograms are built."""

    layout: np.ndarray
    source: np.ndarray | None  # the layout of the blocks' words, or None if they are used without repacking

    @classmethod
    def build_from_layout(cls, source: np.ndarray, may_pack: bool) -> FeaturePacking:
        """Pack the features of the layout `source` if `may_pack` and it saves enough; else keep their fields."""
        n_bins = source[:, LAYOUT_N_BINS]
        layout = np.column_stack([source, np.ones_like(n_bins), n_bins, np.ones_like(n_bins)])
        unpacked = cls(make_readonly(layout.copy()), None)
        if not (may_pack and (fields := _group_features_into_fields(source))):
            return unpacked
        spans = np.array([n_bins[field].prod() for field in fields])
        field_layouts = build_layout(spans, 0 * spans, np.full_like(spans, DENSE))
        for field, span, field_layout in zip(fields, spans, field_layouts, strict=True):
            copies = max((n for n in (2, MAX_COPIES) if n * span <= 256), default=1)
            layout[field, : LAYOUT_MASK + 1] = field_layout[: LAYOUT_MASK + 1]
            layout[field, LAYOUT_STRIDE] = np.cumprod([1, *n_bins[field[:-1]]])
            layout[field, LAYOUT_SPAN], layout[field, LAYOUT_COPIES] = span * copies, copies
        is_small = count_words(field_layouts) <= max(ALWAYS_PACK_WORDS, MAX_PACKED_FRACTION * count_words(source))
        if is_small and (layout[:, LAYOUT_SPAN] > n_bins).any():
            return cls(make_readonly(layout), make_readonly(source))
        return unpacked

    def pack_features(self, packed_bins: np.ndarray) -> np.ndarray:
        """Convert `packed_bins` (n_words, n_rows) uint32 from the layout `source` to `layout`."""
        packed = np.zeros((count_words(self.layout), packed_bins.shape[1]), np.uint32)
        _repack_bins(make_readonly(packed_bins), self.source, self.layout, packed)
        return packed


def _group_features_into_fields(layout: np.ndarray) -> list[list[int]]:
    """Group the dense features into bytes: the largest remaining one, plus as many of the smallest as fit."""
    n_bins, dense = layout[:, LAYOUT_N_BINS].tolist(), np.flatnonzero(layout[:, LAYOUT_DEFAULT_BIN] == DENSE).tolist()
    fields = [[feature] for feature in dense if n_bins[feature] == 1]  # radix-1 digits would be ambiguous
    remaining = sorted((feature for feature in dense if n_bins[feature] > 1), key=lambda feature: -n_bins[feature])
    while remaining:
        field = [remaining.pop(0)]
        span = n_bins[field[0]]
        while remaining and span * n_bins[remaining[-1]] <= 256:
            field.append(remaining.pop())
            span *= n_bins[field[-1]]
        fields.append(field)
    return fields


@compile_kernel
def _repack_bins(packed_bins: np.ndarray, source: np.ndarray, layout: np.ndarray, packed: np.ndarray) -> None:
    """Add each dense feature of `packed_bins` to its field of the zeroed `packed`. Both are (words, rows) uint32."""
    for feature in range(len(layout)):
        old, new = source[feature], layout[feature]
        if old[LAYOUT_DEFAULT_BIN] != DENSE:
            continue
        words = packed_bins[old[LAYOUT_WORD]]
        out = packed[new[LAYOUT_WORD]]
        shift = uint32(old[LAYOUT_SHIFT])
        mask = uint32(old[LAYOUT_MASK])
        stride = uint32(new[LAYOUT_STRIDE] << new[LAYOUT_SHIFT])
        copy_stride = uint32(new[LAYOUT_SPAN] // new[LAYOUT_COPIES] << new[LAYOUT_SHIFT])
        is_last_digit = new[LAYOUT_STRIDE] * new[LAYOUT_N_BINS] * new[LAYOUT_COPIES] == new[LAYOUT_SPAN]
        copy_mask = uint32(new[LAYOUT_COPIES] - 1 if is_last_digit else 0)
        for row in range(out.size):
            out[row] += (words[row] >> shift & mask) * stride + (uint32(row) & copy_mask) * copy_stride


class HistogramLayout(NamedTuple):
    """The bin range of each feature in a node's histogram.

    With sparse features, the last bin holds the node total and their default bins stay empty.
    """

    features: np.ndarray  # int64 indices of the features in use
    offsets: np.ndarray  # (n_features + 1,) int64: the first bin of each feature
    n_bins: int
    total_range: tuple[int, int]  # a range of bins whose sum is the node total
    key: bytes  # a bit mask of `features`, from which a worker rebuilds the layout

    @classmethod
    def build_from_features(cls, layout: np.ndarray, features: np.ndarray) -> HistogramLayout:
        """Lay out the bins of `features`, which are ascending row indices of `layout`."""
        sizes = np.zeros(len(layout) + 1, np.int64)
        sizes[features + 1] = layout[features, LAYOUT_N_BINS]
        offsets, key = make_readonly(np.cumsum(sizes)), np.packbits(sizes[1:]).tobytes()
        if (layout[features, LAYOUT_DEFAULT_BIN] == DENSE).all():
            return cls(make_readonly(features), offsets, int(offsets[-1]), (0, int(sizes[features[0] + 1])), key)
        n_bins = int(offsets[-1]) + DISCARD_BINS + 1
        return cls(make_readonly(features), offsets, n_bins, (n_bins - 1, n_bins), key)


class AccumulationPlan(NamedTuple):
    """The passes over a block's words that fill histograms of one layout."""

    key: bytes
    n_bins: int
    passes: np.ndarray
    members: np.ndarray
    entry_offsets: np.ndarray  # (n_features,) int64 first bins; empty unless a sparse feature is in use

    @classmethod
    def build_from_key(cls, layout: np.ndarray, key: bytes) -> AccumulationPlan:
        """Plan the passes for the `HistogramLayout` with this `key`. `layout` is a `FeaturePacking.layout`."""
        in_use = np.unpackbits(np.frombuffer(key, np.uint8), count=len(layout)).astype(bool)
        is_dense = layout[:, LAYOUT_DEFAULT_BIN] == DENSE
        _, offsets, n_bins, _, _ = HistogramLayout.build_from_features(layout, np.flatnonzero(in_use))
        by_word, passes, members = dict[int, list[list[int]]](), [], list[list[int]]()
        for feature in np.column_stack([layout, offsets[:-1]])[in_use & is_dense].tolist():
            by_word.setdefault(feature[LAYOUT_WORD], []).append(feature)
        for word, features in sorted(by_word.items()):
            shifts, targets, first = sorted({feature[LAYOUT_SHIFT] for feature in features}), [JOINT] * 4, len(members)
            for feature in features:
                field, offset = shifts.index(feature[LAYOUT_SHIFT]), feature[-1]
                size, span = feature[LAYOUT_N_BINS], feature[LAYOUT_SPAN]
                members.append([offset, size, -1 if span == size else field, feature[LAYOUT_STRIDE], span])
                targets[field] = offset if span == size else JOINT
            mask = features[0][LAYOUT_MASK]
            passes.append([word, mask, len(shifts), first, len(members), *(shifts * 4)[:4], *targets])
        entry_offsets = np.where(in_use, offsets[:-1], offsets[-1]) if (in_use & ~is_dense).any() else offsets[:0]
        tables = np.array(passes, np.int64).reshape(-1, PASS_TARGETS + 4), np.array(members, np.int64).reshape(-1, 5)
        return cls(key, n_bins, *map(make_readonly, (*tables, entry_offsets)))
