"""Rewrite split rules for an extended schema, so that the trees predict the same for every input."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dask_ensembles.features.binned_rows import LAYOUT_N_BINS, MISSING_BIN
from dask_ensembles.features.schema import Schema
from dask_ensembles.features.schema_extension import map_to_old_bins
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.tree_structure import iter_trees
from dask_ensembles.model.trees import SPLIT_FEATURE, SPLIT_RULE, TreeChunkBuilder, Trees

NEEDS_BITSET = -1


def remap_ensemble(ensemble: Ensemble, schema: Schema) -> Ensemble:
    """Return `ensemble` for `schema`, which extends its own. Added categories take the branch of missing values."""
    old_schema, aggregator = ensemble.aggregator.schema, replace(ensemble.aggregator, schema=schema)
    bin_maps = {
        index: map_to_old_bins(old, extended)
        for index, (old, extended) in enumerate(zip(old_schema.features, schema.features, strict=True))
        if old.n_bins != extended.n_bins
    }
    if not bin_maps:
        return Ensemble(aggregator, ensemble.chunks)
    remapper = _RuleRemapper(old_schema.layout[:, LAYOUT_N_BINS], bin_maps)
    trees = map(remapper.remap_tree, iter_trees(*ensemble.tree_chunks))
    return Ensemble(aggregator, TreeChunkBuilder(trees).build_chunks())


class _RuleRemapper:
    """A converter of split rules. `bin_maps` has the old bin of each new bin, by index of the changed features."""

    def __init__(self, old_bin_counts: np.ndarray, bin_maps: Mapping[int, np.ndarray]) -> None:
        self._old_bin_counts, self._bin_maps = old_bin_counts, bin_maps
        tables = {index: _build_threshold_table(bin_map, old_bin_counts[index]) for index, bin_map in bin_maps.items()}
        self._thresholds = np.concatenate(list(tables.values()))
        self._table_sizes, self._table_offsets = np.zeros((2, len(old_bin_counts)), np.int64)
        self._table_sizes[list(tables)] = sizes = [len(table) for table in tables.values()]
        self._table_offsets[list(tables)] = np.cumsum(sizes) - sizes

    def remap_tree(self, tree: Trees) -> Trees:
        """Return a single tree with its rules converted to the new bins."""
        splits, features, old_rules = tree.splits.copy(), tree.splits[:, SPLIT_FEATURE], tree.splits[:, SPLIT_RULE]
        indices = np.flatnonzero((old_rules >= 0) & (self._table_sizes[features] > 0))
        # A rule may extend beyond the last bin; the table's last two entries send every value left.
        rules = np.minimum(old_rules[indices], self._table_sizes[features[indices]] - 2 + (old_rules[indices] & 1))
        splits[indices, SPLIT_RULE] = self._thresholds[self._table_offsets[features[indices]] + rules]

        bitsets, word_count, is_bitset = [np.empty(0, np.uint32)], 0, splits[:, SPLIT_RULE] < 0
        offsets: dict[tuple[int, int], int] = {}
        for index in np.flatnonzero(is_bitset).tolist():
            if (condition := (int(features[index]), int(old_rules[index]))) not in offsets:
                bitsets.append(self._build_bitset(*condition, tree.category_bitsets))
                offsets[condition], word_count = word_count, word_count + len(bitsets[-1])
            splits[index, SPLIT_RULE] = ~offsets[condition]
        return Trees.build_single_tree(splits, tree.gains, np.concatenate(bitsets), tree.values, tree.leaf_weights)

    def _build_bitset(self, feature: int, rule: int, old_bitsets: np.ndarray) -> np.ndarray:
        """Return the uint32 bitset of the new bins that the old `rule` sends left."""
        old_bins = self._bin_maps[feature] if feature in self._bin_maps else np.arange(self._old_bin_counts[feature])
        if rule < 0:
            goes_left = old_bitsets[~rule + (old_bins >> 5)] >> (old_bins & 31) & 1
        else:
            goes_left = (old_bins >= rule & 1) & (old_bins <= (rule & 1) + (rule >> 1))
        packed = np.zeros(-(-len(old_bins) // 32) * 4, np.uint8)
        packed[: -(-len(old_bins) // 8)] = np.packbits(goes_left, bitorder="little")
        return packed.view("<u4")


def _build_threshold_table(bin_map: np.ndarray, old_bin_count: int) -> np.ndarray:
    """Return the new rule for each old threshold rule, or NEEDS_BITSET if its left bins are no longer a range."""
    old_rules = np.arange(2 * old_bin_count)
    low = old_rules & 1
    last_left = np.searchsorted(np.maximum.accumulate(bin_map), low + (old_rules >> 1), "right") - 1
    added_bins = 1 + np.flatnonzero(bin_map[1:] == MISSING_BIN)
    if len(added_bins):
        is_range = np.where(low, last_left < added_bins[0], last_left >= added_bins[-1])
        return np.where(is_range & (last_left >= low), (last_left - low) << 1 | low, NEEDS_BITSET)
    return (last_left - low) << 1 | low
