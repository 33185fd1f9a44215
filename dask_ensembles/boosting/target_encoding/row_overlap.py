"""Prevent target leakage when a warm start trains on rows that an earlier fit's target encodings include.

The earlier trees' stored encodings contain such a row's target, so its residual would be too small. Each fit records
hashes of its rows; a warm start recomputes the ordered means for the rows that match.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypedDict

import numpy as np

from dask_ensembles.boosting.target_encoding.encoder import (
    EncodingTask,
    OrderedTargetEncoder,
    Overlap,
    RowSelector,
    compute_totals,
)
from dask_ensembles.boosting.target_encoding.ordered_means import (
    N_ORDERING_BUCKETS,
    TOTAL_FIRST_TARGET,
    TargetTerms,
    compute_prefix_means,
)
from dask_ensembles.features.binned_rows import LAYOUT_MASK, LAYOUT_SHIFT, LAYOUT_WORD
from dask_ensembles.features.schema import Schema
from dask_ensembles.features.schema_extension import map_to_old_bins
from dask_ensembles.features.target_encoding import TargetEncoding
from dask_ensembles.numerics.keyed_random import draw_fractions
from dask_ensembles.runtime.base import ReduceBlocks
from dask_ensembles.runtime.spill import SpillAllocator
from dask_ensembles.training_data.blocks import Block

MAX_RECORDED_ROWS = 2**19  # above this, only the rarest keys: a row's effect on its key's mean is 1 / row count
MAX_HASHED_FEATURES = 16
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class HashedFeature(TypedDict):
    """A feature that row hashes include, with its bins in the recorded fit."""

    index: int
    bin_count: int
    edges: np.ndarray


class StatisticRecord(TypedDict):
    """The stored state of one target encoding."""

    priors: np.ndarray
    edges: list[np.ndarray]
    is_recorded: np.ndarray  # for each key, whether its rows are in `row_hashes`


class EncodingRecord(TypedDict):
    """The state of one fit's target encodings. Model files store these keys."""

    row_hashes: np.ndarray  # sorted uint32
    recorded_fraction: float  # of the training rows
    duplicate_fraction: float  # of the training rows: those recorded that have the same hash as another
    features: list[HashedFeature]
    classes: np.ndarray | None
    target_range: tuple[float, float]
    mean_weight: float
    is_rate: bool
    statistics: dict[str, StatisticRecord]  # by `TargetEncoding.fingerprint`


def record_encoded_rows(
    reduce_blocks: ReduceBlocks, schema: Schema, encoder: OrderedTargetEncoder, records: Sequence[EncodingRecord]
) -> list[EncodingRecord]:
    """Return `records`, followed by a record of the encodings that this fit added, if any."""
    recorded = {fingerprint for record in records for fingerprint in record["statistics"]}
    added = {fingerprint: state for fingerprint, state in encoder.fitted.items() if fingerprint not in recorded}
    if not added:
        return list(records)
    max_row_count = _find_max_row_count([state.row_counts for state in added.values()])
    statistics = {
        key: StatisticRecord(priors=state.priors, edges=state.edges, is_recorded=state.row_counts <= max_row_count)
        for key, state in added.items()
    }
    key_masks = [
        (encoding, statistics[key]["is_recorded"])
        for encoding in encoder.target_encodings
        if (key := encoding.fingerprint) in added and statistics[key]["is_recorded"] @ added[key].row_counts
    ]
    if not key_masks:
        return list(records)
    features, first = _select_hashed_features(schema), next(iter(added.values()))
    task = _CollectHashesTask(encoder.weighting, _RowHasher(schema, features), encoder.layout, key_masks)
    row_hashes, multiplicities = np.unique(np.concatenate(reduce_blocks(task)), return_counts=True)
    n_rows, target_terms = first.row_counts.sum(), first.target_terms
    record = EncodingRecord(
        row_hashes=row_hashes,
        recorded_fraction=float(multiplicities.sum() / n_rows),
        duplicate_fraction=float(multiplicities[multiplicities > 1].sum() / n_rows),
        features=features,
        classes=target_terms.classes,
        target_range=(target_terms.low, target_terms.high),
        mean_weight=target_terms.mean_weight,
        is_rate=target_terms.is_rate,
        statistics=statistics,
    )
    return [*records, record]


def restore_encodings(
    reduce_blocks: ReduceBlocks, schema: Schema, encoder: OrderedTargetEncoder, records: Sequence[EncodingRecord]
) -> OrderedTargetEncoder:
    """Return `encoder` with ordered bins for the earlier encodings that this fit did not reproduce exactly."""
    overlaps = []
    for record in records:
        encodings = {
            index: encoding
            for index, encoding in enumerate(encoder.target_encodings)
            if encoding.fingerprint in record["statistics"] and encoder.ordered_bins[index] is None
        }
        if not encodings:
            continue
        select_rows = partial(_match_rows, _RowHasher(schema, record["features"]), record["row_hashes"])
        n_matches, n_rows = reduce_blocks(_CountMatchesTask(encoder.weighting, select_rows))
        if not _has_overlap(record, n_matches / max(n_rows, 1)):
            continue
        target_terms = TargetTerms(record["classes"], *record["target_range"], record["mean_weight"], record["is_rate"])
        all_totals = compute_totals(reduce_blocks, encoder, list(encodings.values()), target_terms, select_rows)
        ordered_bins = {
            index: _compute_ordered_bins(encoding, record["statistics"][encoding.fingerprint], totals)
            for (index, encoding), totals in zip(encodings.items(), all_totals, strict=True)
        }
        overlaps.append(Overlap(select_rows, ordered_bins))
    return replace(encoder, overlaps=overlaps)


def _has_overlap(record: EncodingRecord, match_fraction: float) -> bool:
    """Return whether most matches are the recorded rows themselves, rather than other rows with equal values.

    `duplicate_fraction` is the Good-Turing estimate of the probability that an independent row matches.
    """
    recorded, duplicated = record["recorded_fraction"], record["duplicate_fraction"]
    return recorded * (match_fraction - duplicated) > (recorded - duplicated) * match_fraction / 2


def _compute_ordered_bins(encoding: TargetEncoding, record: StatisticRecord, totals: np.ndarray) -> np.ndarray:
    """Bin the ordered means of the recorded keys. Other keys, and the row count feature, keep their stored bins."""
    ordered, keys = np.repeat(encoding.bins[:, :, None], N_ORDERING_BUCKETS + 1, axis=2), record["is_recorded"]
    # The record comes from a model file: the reshape and the minimum keep kernel indices in range.
    means = compute_prefix_means(totals, record["priors"].reshape(totals.shape[2] - TOTAL_FIRST_TARGET))
    for index, edges in enumerate(record["edges"]):
        ordered[index, keys] = np.minimum(1 + np.searchsorted(edges, means[index, keys]), encoding.n_bins[index] - 1)
    return ordered


def _find_max_row_count(row_counts: Sequence[np.ndarray]) -> int:
    """Return the largest per-key row count such that the keys up to it have at most MAX_RECORDED_ROWS rows."""
    counts = np.sort(np.concatenate(row_counts))
    excluded_counts = counts[np.cumsum(counts) > MAX_RECORDED_ROWS]
    records_every_row = row_counts[0].sum() <= MAX_RECORDED_ROWS
    return int(counts[-1] if records_every_row else excluded_counts[0] - 1)


def _select_hashed_features(schema: Schema) -> list[HashedFeature]:
    """Return the dense features with most bins, except ordered categoricals, whose bins a warm start can renumber."""
    features = [
        HashedFeature(index=index, bin_count=feature.n_bins, edges=feature.edges)
        for index, feature in enumerate(schema.features)
        if feature.logical_type is not None
        and not feature.sparse
        and (feature.categories is None or not feature.ordered)
    ]
    return sorted(features, key=lambda feature: -feature["bin_count"])[:MAX_HASHED_FEATURES]


class _RowHasher:
    """A hash of a row's target and its bins in the recorded fit, which do not change when `schema` is extended."""

    def __init__(self, schema: Schema, features: Sequence[HashedFeature]) -> None:
        self._layout = schema.layout[[feature["index"] for feature in features]]
        self._bin_maps = []
        for recorded in features:
            feature = schema.features[recorded["index"]]
            categories = None if feature.categories is None else feature.categories[: recorded["bin_count"] - 1]
            old_feature = replace(feature, edges=recorded["edges"], categories=categories)
            self._bin_maps.append(map_to_old_bins(old_feature, feature).astype(np.uint64))

    def __call__(self, block: Block, rows: np.ndarray | slice) -> np.ndarray:
        packed_bins = block.packed_bins.load_array()
        hashes = block.targets.load_array()[rows].astype(np.float64).view(np.uint64)
        for location, bin_map in zip(self._layout.tolist(), self._bin_maps, strict=True):
            bins = packed_bins[location[LAYOUT_WORD], rows] >> location[LAYOUT_SHIFT] & location[LAYOUT_MASK]
            hashes = hashes * _HASH_MULTIPLIER + bin_map.take(bins)
        return np.asarray(draw_fractions(np.uint64(0), hashes.view(np.int64)) * 2**32, np.uint32)


def _match_rows(hash_rows: _RowHasher, sorted_hashes: np.ndarray, block: Block) -> np.ndarray:
    """Return a mask of the block's rows whose hashes are in `sorted_hashes`."""
    hashes = hash_rows(block, slice(None))
    return np.asarray(sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip") == hashes)


@dataclass(frozen=True)
class _CountMatchesTask(EncodingTask):
    """A task that counts the training rows that `select_rows` selects, and all training rows."""

    select_rows: RowSelector

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> np.ndarray:
        counts = np.zeros(2, np.int64)
        for block, weights in self.iter_weights(blocks):
            counts += np.count_nonzero(weights[self.select_rows(block)]), np.count_nonzero(weights)
        return counts


@dataclass(frozen=True)
class _CollectHashesTask(EncodingTask):
    """A task that hashes the training rows whose key is in the mask of any encoding."""

    hash_rows: _RowHasher
    layout: np.ndarray
    key_masks: Sequence[tuple[TargetEncoding, np.ndarray]]

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> list[np.ndarray]:
        hashes = []
        for block, weights in self.iter_weights(blocks):
            is_recorded = np.zeros(block.n_rows, bool)
            for encoding, key_mask in self.key_masks:
                if not is_recorded.all():
                    is_recorded |= key_mask[encoding.find_key_indices(block.packed_bins.load_array(), self.layout)]
            hashes.append(self.hash_rows(block, np.flatnonzero(is_recorded & (weights > 0))))
        return hashes
