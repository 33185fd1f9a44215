"""Fit ordered target encodings for high-cardinality categorical features, and apply them to the training blocks.

An encoding's `ordered_bins` is uint8 (n_derived_features, n_keys + 1, N_ORDERING_BUCKETS + 1). The last key is for
unseen categories, and the last bucket for rows that do not train. `ordered_means` defines `terms` and `totals`.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from dask_ensembles.boosting.row_state import RowWeighting, load_offsets
from dask_ensembles.boosting.target_encoding.feature_crosses import EncodingSample, select_feature_crosses
from dask_ensembles.boosting.target_encoding.ordered_means import (
    N_ORDERING_BUCKETS,
    TOTAL_FIRST_TARGET,
    TOTAL_ROW_COUNT,
    TOTAL_WEIGHT,
    OrderingBuckets,
    TargetTerms,
    add_to_totals,
    compute_prefix_means,
    remove_offsets,
)
from dask_ensembles.dataset.targets import GROUPS, TIME_COLUMN
from dask_ensembles.features.bin_edges import compute_quantile_edges
from dask_ensembles.features.bin_mapper import bin_numbers
from dask_ensembles.features.binned_rows import LAYOUT_N_BINS, LAYOUT_UNORDERED, LAYOUT_WORD, count_words
from dask_ensembles.features.schema import Schema
from dask_ensembles.features.target_encoding import TargetEncoding, append_features, hash_categories
from dask_ensembles.numerics.keyed_random import RandomStream, draw_fractions, make_key
from dask_ensembles.runtime.base import ReduceBlocks
from dask_ensembles.runtime.spill import SpillAllocator
from dask_ensembles.training_data.blocks import Block

MAX_NATIVE_CATEGORIES = 32  # with more, splits on category sets overfit
SAMPLE_ROWS = 100_000
MIN_ROWS_PER_CATEGORY = 30  # for an encoded feature to keep its native splits; more if categories are many
MAX_CROSS_TOTALS = 3 * 2**15  # keys times statistics
MAX_ENCODED_CLASSES = 8
MAX_ENCODED_FEATURES = 200
N_FREQUENCY_BINS, N_MEAN_BINS = 32, 128  # for classification and regression
MAX_TOTALS_BYTES = 2**25  # in one message

type RowSelector = Callable[[Block], np.ndarray]  # returns a mask


class FittedEncoder(NamedTuple):
    """The values that reproduce an encoding's ordered bins from its rows."""

    target_terms: TargetTerms
    priors: np.ndarray
    edges: list[np.ndarray]  # for each mean
    row_counts: np.ndarray  # for each key


class Overlap(NamedTuple):
    """The ordered bins for the rows of a warm start that an earlier fit's encodings include."""

    select_rows: RowSelector
    ordered_bins: dict[int, np.ndarray]  # by index in `OrderedTargetEncoder.target_encodings`


@dataclass(frozen=True)
class OrderedTargetEncoder:
    """A callable that returns a block's packed bins with the target-encoded features appended."""

    layout: np.ndarray  # of the original features
    target_encodings: Sequence[TargetEncoding]
    ordered_bins: Sequence[np.ndarray | None]  # None for an encoding that was fitted on other rows
    weighting: RowWeighting
    buckets: OrderingBuckets
    fitted: Mapping[str, FittedEncoder] = field(default_factory=dict)  # this fit's, by `TargetEncoding.fingerprint`
    overlaps: Sequence[Overlap] = ()

    @classmethod
    def build_from_schema(cls, schema: Schema, weighting: RowWeighting) -> Self:
        """Return an encoder with only the encodings that `schema` has from a warm start."""
        buckets = OrderingBuckets(make_key(weighting.seed, RandomStream.ORDERING_BUCKETS), None)
        encodings = schema.target_encodings
        return cls(schema.layout[: len(schema.features)], encodings, [None] * len(encodings), weighting, buckets)

    def __call__(self, block: Block) -> np.ndarray:
        packed_bins, derived = block.packed_bins.load_array()[: count_words(self.layout)], []
        buckets: np.ndarray | int = N_ORDERING_BUCKETS
        if block.dataset == 0:
            is_training = self.weighting.compute_training_weights(block) > 0
            buckets = np.where(is_training, self.buckets.assign_block(block), N_ORDERING_BUCKETS)
        for encoding, ordered in zip(self.target_encodings, self.ordered_bins, strict=True):
            key_indices = encoding.find_key_indices(packed_bins, self.layout)
            derived.append(encoding.bins[:, key_indices] if ordered is None else ordered[:, key_indices, buckets])
        for select_rows, ordered_bins in self.overlaps if block.dataset == 0 else ():
            rows = np.flatnonzero(select_rows(block))
            selected_bins, selected_buckets = packed_bins.take(rows, axis=1), np.take(buckets, rows)
            for index, ordered in ordered_bins.items():
                key_indices = self.target_encodings[index].find_key_indices(selected_bins, self.layout)
                derived[index][:, rows] = ordered[:, key_indices, selected_buckets]
        return append_features(packed_bins, derived)

    def get_usable_features(self, keep_native: bool, n_rows: int) -> np.ndarray:
        """Return the indices of this fit's encoded features, and of the original features that they do not replace.

        With `keep_native`, an encoded column stays usable if `n_rows` is large enough for its category count.
        """
        is_current = [ordered is not None for ordered in self.ordered_bins]
        widths = [len(encoding.bins) for encoding in self.target_encodings]
        usable = np.append(np.ones(len(self.layout), bool), np.repeat(is_current, widths))
        n_classes, n_categories = self.weighting.preceding_class_counts.shape[1], self.layout[:, LAYOUT_N_BINS] - 1
        has_enough_rows = n_rows >= n_categories * np.maximum(MIN_ROWS_PER_CATEGORY, n_categories // 4)
        for encoding in itertools.compress(self.target_encodings, is_current):
            if len(encoding.sources) == 1 and n_classes <= MAX_ENCODED_CLASSES:
                usable[encoding.sources[0]] = keep_native and has_enough_rows[encoding.sources[0]]
        return np.flatnonzero(usable)


def find_high_cardinality_features(layout: np.ndarray) -> np.ndarray:
    """Return a mask of the unordered features with more than MAX_NATIVE_CATEGORIES categories."""
    return (layout[:, LAYOUT_UNORDERED] > 0) & (layout[:, LAYOUT_N_BINS] > MAX_NATIVE_CATEGORIES + 1)


def fit_target_encodings(
    reduce_blocks: ReduceBlocks,
    encoder: OrderedTargetEncoder,
    n_rows: int,
    *,
    is_classifier: bool,
    is_rate: bool,
    use_crosses: bool,
) -> OrderedTargetEncoder:
    """Return `encoder` with this fit's encodings added. `n_rows` counts the rows with non-zero weight."""
    layout, weighting = encoder.layout, encoder.weighting
    if not len(high_cardinality := np.flatnonzero(find_high_cardinality_features(layout))):
        return encoder
    categorical = np.flatnonzero((layout[:, LAYOUT_UNORDERED] > 0) & (layout[:, LAYOUT_N_BINS] > 2))
    sample_layout = layout.copy()
    words, sample_layout[categorical, LAYOUT_WORD] = np.unique(layout[categorical, LAYOUT_WORD], return_inverse=True)
    parts = reduce_blocks(_SampleRowsTask(weighting, SAMPLE_ROWS / n_rows, words))
    parts.sort(key=lambda part: part["indices"][:1].tolist())
    rows = {name: np.concatenate([part[name] for part in parts], axis=-1) for name in parts[0]}
    if not len(rows["indices"]):
        return encoder

    by_group = GROUPS in rows and bool((rows[GROUPS] != rows[GROUPS][0]).any())  # one group would exclude every row
    time_edges = compute_quantile_edges(rows[TIME_COLUMN], N_ORDERING_BUCKETS) if TIME_COLUMN in rows else None
    encoder = replace(encoder, buckets=OrderingBuckets(encoder.buckets.key, time_edges, by_group))
    target_terms = _fit_target_terms(rows, is_classifier, is_rate)
    terms = target_terms.compute_terms(rows["targets"], rows["weights"], rows.get("offsets"))
    priors = terms[:, TOTAL_FIRST_TARGET:].sum(axis=0) / terms[:, TOTAL_WEIGHT].sum()
    counters = rows[GROUPS].astype(np.int64) if by_group else rows["indices"]
    buckets = encoder.buckets.assign_rows(counters, rows.get(TIME_COLUMN))
    sample = EncodingSample(rows["packed_bins"], sample_layout, buckets, terms, priors)

    all_sources: list[tuple[int, ...]] = [(int(i),) for i in high_cardinality[:MAX_ENCODED_FEATURES]]
    all_sources += select_feature_crosses(sample, categorical[:MAX_ENCODED_FEATURES].tolist()) if use_crosses else []
    unfitted = [_select_keys(sample, sources) for sources in all_sources]
    encodings, ordered_bins, fitted = list(encoder.target_encodings), {}, {}
    existing = {encoding.fingerprint for encoding in encodings}
    for keys_only, totals in zip(unfitted, compute_totals(reduce_blocks, encoder, unfitted, target_terms), strict=True):
        encoding, bins, state = _fit_encoding(keys_only, totals, sample, target_terms)
        ordered_bins[encoding.fingerprint], fitted[encoding.fingerprint] = bins, state
        if encoding.fingerprint not in existing:
            encodings.append(encoding)
    all_bins = [ordered_bins.get(encoding.fingerprint) for encoding in encodings]
    return replace(encoder, target_encodings=encodings, ordered_bins=all_bins, fitted=fitted)


def compute_totals(
    reduce_blocks: ReduceBlocks,
    encoder: OrderedTargetEncoder,
    encodings: Sequence[TargetEncoding],
    target_terms: TargetTerms,
    select_rows: RowSelector | None = None,
) -> Iterator[np.ndarray]:
    """Yield the `totals` of each of `encodings`, over the training rows that `select_rows` selects."""
    n_statistics = TOTAL_FIRST_TARGET + (1 if target_terms.classes is None else len(target_terms.classes))
    for batch in _split_into_batches(encodings, n_statistics):
        task = _SumTermsTask(
            encoder.weighting, encoder.layout, batch, encoder.buckets, target_terms, n_statistics, select_rows
        )
        yield from np.split(reduce_blocks(task), np.cumsum([len(encoding.keys) + 1 for encoding in batch])[:-1])


def _split_into_batches(encodings: Sequence[TargetEncoding], n_statistics: int) -> Iterator[list[TargetEncoding]]:
    """Yield consecutive encodings whose totals fit in MAX_TOTALS_BYTES together."""
    batch: list[TargetEncoding] = []
    for encoding in encodings:
        n_keys = sum(len(member.keys) for member in (*batch, encoding))
        if batch and n_keys * N_ORDERING_BUCKETS * n_statistics * 8 > MAX_TOTALS_BYTES:
            yield batch
            batch = []
        batch.append(encoding)
    yield batch


def _fit_target_terms(rows: dict[str, np.ndarray], is_classifier: bool, is_rate: bool) -> TargetTerms:
    """Choose, from the sampled `rows`, the classes to encode or the range to clip the target to."""
    if is_classifier:
        by_frequency = np.argsort(-np.bincount(rows["targets"], minlength=2), kind="stable")
        classes = np.array([1]) if len(by_frequency) == 2 else by_frequency[:MAX_ENCODED_CLASSES]
        return TargetTerms(classes, 0, 1, float(rows["weights"].mean()), False)
    targets, weights = remove_offsets(rows["targets"], rows["weights"], rows.get("offsets"), is_rate)
    low, high = np.quantile(targets, [0.001, 0.999])
    low, high = (low, high) if low < high else (targets.min(), targets.max())
    return TargetTerms(None, float(low), float(high), float(weights.mean()), is_rate)


def _select_keys(sample: EncodingSample, sources: tuple[int, ...]) -> TargetEncoding:
    """Return an encoding with only keys: every category of one feature, or the most frequent values of a cross."""
    if len(sources) == 1:
        categories = np.arange(sample.layout[sources[0], LAYOUT_N_BINS], dtype=np.uint32)[None]
        keys = np.sort(hash_categories(categories, np.array([[0, 0, 2**16 - 1, 2**16, 0, 0]]), [0]))
    else:
        keys, counts = np.unique(hash_categories(sample.packed_bins, sample.layout, sources), return_counts=True)
        keys = keys[np.sort(np.argsort(-counts, kind="stable")[: MAX_CROSS_TOTALS // sample.terms.shape[1]])]
    return TargetEncoding(sources, keys, np.empty((0, 0), np.uint8), np.empty(0, np.int64), "")


def _fit_encoding(
    encoding: TargetEncoding, totals: np.ndarray, sample: EncodingSample, target_terms: TargetTerms
) -> tuple[TargetEncoding, np.ndarray, FittedEncoder]:
    """Bin each mean and the count of other rows with the key. Return the encoding, its `ordered_bins` and state."""
    row_counts = totals[:, :, TOTAL_ROW_COUNT].sum(axis=1)
    other_counts = row_counts[:, None] - (np.arange(N_ORDERING_BUCKETS + 1) < N_ORDERING_BUCKETS)
    other_counts[-1] = 0
    features = [*compute_prefix_means(totals, sample.priors), other_counts.astype(np.float32)]
    key_indices = encoding.find_key_indices(sample.packed_bins, sample.layout)
    max_bins = N_MEAN_BINS if target_terms.classes is None else N_FREQUENCY_BINS
    edges = [compute_quantile_edges(values[key_indices, sample.buckets], max_bins) for values in features]
    ordered = np.array(list(map(bin_numbers, features, edges, strict=True)), np.uint8)
    digest = hashlib.blake2b(repr(encoding.sources).encode() + encoding.keys.tobytes() + ordered.tobytes())
    n_bins = np.array([len(feature_edges) + 2 for feature_edges in edges])
    encoding = replace(encoding, bins=ordered[:, :, -1].copy(), n_bins=n_bins, fingerprint=digest.hexdigest()[:16])
    return encoding, ordered, FittedEncoder(target_terms, sample.priors, edges[:-1], row_counts)


@dataclass(frozen=True)
class EncodingTask:
    """The base class of the block tasks that read the bins of the training rows."""

    weighting: RowWeighting

    def prefetch_arrays(self, block: Block) -> None:
        block.packed_bins.prefetch_arrays()

    def iter_weights(self, blocks: Iterable[Block]) -> Iterator[tuple[Block, np.ndarray]]:
        """Yield each training block with its row weights, which are zero for held-out rows."""
        return ((block, self.weighting.compute_training_weights(block)) for block in blocks if block.dataset == 0)


@dataclass(frozen=True)
class _SampleRowsTask(EncodingTask):
    """A task that returns a random `fraction` of each block's training rows, as arrays by name."""

    fraction: float
    words: np.ndarray  # the indices in `packed_bins` to copy

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> list[dict[str, np.ndarray]]:
        parts, key = [], make_key(0, RandomStream.ENCODING_SAMPLE)
        for block, weights in self.iter_weights(blocks):
            indices, columns = block.first_row + np.arange(block.n_rows), block.auxiliary_columns
            rows = np.flatnonzero((draw_fractions(key, indices) < self.fraction) & (weights > 0))
            targets, offsets = block.targets.load_array(), load_offsets(block)
            arrays = {"indices": indices, "weights": weights, "targets": targets, "offsets": offsets}
            arrays |= {role: columns[role].load_array() for role in (TIME_COLUMN, GROUPS) if role in columns}
            part = {name: array[rows] for name, array in arrays.items() if array is not None}
            parts.append(part | {"packed_bins": block.packed_bins.load_array()[np.ix_(self.words, rows)]})
        return parts


@dataclass(frozen=True)
class _SumTermsTask(EncodingTask):
    """A task that returns the `totals` of `encodings`, concatenated along the key axis."""

    layout: np.ndarray
    encodings: Sequence[TargetEncoding]
    buckets: OrderingBuckets
    target_terms: TargetTerms
    n_statistics: int
    select_rows: RowSelector | None

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> np.ndarray:
        ends = np.cumsum([len(encoding.keys) + 1 for encoding in self.encodings])
        all_totals = np.zeros((ends[-1], N_ORDERING_BUCKETS, self.n_statistics), np.int64)
        for block, weights in self.iter_weights(blocks):
            packed_bins, buckets = block.packed_bins.load_array(), self.buckets.assign_block(block)
            selected_weights = weights if self.select_rows is None else weights * self.select_rows(block)
            terms = self.target_terms.compute_terms(block.targets.load_array(), selected_weights, load_offsets(block))
            for encoding, totals in zip(self.encodings, np.split(all_totals, ends[:-1]), strict=True):
                add_to_totals(encoding.find_key_indices(packed_bins, self.layout), buckets, terms, totals)
        return all_totals
