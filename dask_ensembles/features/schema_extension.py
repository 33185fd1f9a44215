"""Extension of a fitted schema with bin edges and categories, so that a warm start can split on new values.

Existing edges and categories are never removed: each new bin is contained in one old bin.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_ensembles.features.bin_edges import NumericSketch
from dask_ensembles.features.categories import hash_long_categories, infer_precision, parse_numbers, round_numbers
from dask_ensembles.features.profiling import DatasetProfile
from dask_ensembles.features.schema import Feature, Schema
from dask_ensembles.io.arrow_types import NUMBER, canonicalize_categories
from dask_ensembles.limits import MAX_BINS
from dask_ensembles.progress import Progress

MAX_SPARSE_BINS = 256  # a sparse entry stores its bin in one byte


def get_data_names(schema: Schema, data_columns: Sequence[str]) -> list[str]:
    """Return the name of each feature in data whose `data_columns` correspond to `schema.columns`."""
    return [
        data_columns[feature.column] + feature.name.removeprefix(schema.columns[feature.column])
        for feature in schema.features
    ]


def extend_features(
    schema: Schema, data_columns: Sequence[str], profile: DatasetProfile, progress: Progress
) -> list[Feature]:
    """Return the schema's features with bins for the values in `profile`. The original training rows add no bins."""
    candidates = {feature.name: feature for feature in profile.build_features()}
    features, sketches = [], profile.numeric_sketches
    for feature, name in zip(schema.features, get_data_names(schema, data_columns), strict=True):
        candidate = candidates.get(name)
        if candidate is None or feature.logical_type not in (None, candidate.logical_type):
            extended = feature  # binning reports a changed type
        elif feature.logical_type is None:
            extended = replace(candidate, name=feature.name)
        elif feature.categories is None:
            edges = _extend_edges(feature.edges, candidate.edges, sketches[name])
            extended = replace(feature, edges=edges, sparse=feature.sparse and len(edges) + 2 <= MAX_SPARSE_BINS)
        else:
            categories = _extend_categories(feature, candidate, profile.aliases.get(name, set()))
            extended = replace(feature, categories=categories)
        if extended.n_bins > MAX_BINS + 1:
            progress.emit_warning(
                f"warm_start cannot add the new values of {feature.name!r}: it would exceed {MAX_BINS:,} bins. "
                "Fit with warm_start=False to use them."
            )
            extended = feature
        features.append(extended)
    return features


def replace_features(schema: Schema, features: Sequence[Feature]) -> Schema:
    """Return `schema` with extended `features`. Its target encodings treat the added categories as missing."""
    encodings = []
    for encoding in schema.target_encodings:
        bin_counts = tuple(schema.features[source].n_bins for source in encoding.sources)
        is_extended = bin_counts != tuple(features[source].n_bins for source in encoding.sources)
        needs_limit = is_extended and not encoding.source_bin_counts
        encodings.append(replace(encoding, source_bin_counts=bin_counts) if needs_limit else encoding)
    return replace(schema, features=list(features), target_encodings=encodings or schema.target_encodings)


def map_to_old_bins(old: Feature, extended: Feature) -> np.ndarray:
    """Return, for each bin of `extended`, the bin that its values have in `old`."""
    if old.logical_type is None:
        return np.zeros(extended.n_bins, np.int64)
    if old.categories is None:
        return np.append(0, 1 + np.searchsorted(old.edges, np.append(extended.edges, np.inf)))
    return np.append(0, 1 + pc.index_in(extended.categories, old.categories).fill_null(-1).to_numpy())


def _extend_edges(edges: np.ndarray, candidates: np.ndarray, sketch: NumericSketch) -> np.ndarray:
    """Add the `candidates` that separate two values of one bin; beyond max_bins, only those in overfull bins."""
    if np.isin(candidates, edges).all():
        return edges
    sample = np.concatenate([*sketch.samples, np.zeros(min(sketch.n_zeros, 1))], dtype=np.float64)
    sample_values, counts = np.unique(sample, return_counts=True)
    distinct = sample_values if sketch.distinct is None else np.array(sorted(sketch.distinct))
    upper_indices, distinct_bins = np.searchsorted(distinct, candidates, "right"), np.searchsorted(edges, distinct)
    candidates = candidates[distinct_bins[upper_indices - 1] == distinct_bins[upper_indices]]
    if len(edges) + len(candidates) >= sketch.max_bins:
        # Otherwise each warm start on the same distribution would add max_bins edges. A bin's most frequent value is
        # not counted, because no edge can divide it.
        sample_bins, mode_counts = np.searchsorted(edges, sample_values), np.zeros(len(edges) + 1, np.int64)
        np.maximum.at(mode_counts, sample_bins, counts)
        divisible_counts = np.bincount(sample_bins, counts, len(mode_counts)) - mode_counts
        expected_count = len(sample) / sketch.max_bins
        is_overfull = divisible_counts > 2 * expected_count + 4 * np.sqrt(expected_count)
        candidates = candidates[is_overfull[np.searchsorted(edges, candidates)]]
    return np.union1d(edges, candidates)


def _extend_categories(feature: Feature, candidate: Feature, aliases: set[bytes]) -> pa.Array:
    """Append new categories; if both features are ordered, insert each before the next known category instead."""
    assert feature.categories is not None and candidate.categories is not None
    known = pa.concat_arrays([hash_long_categories(feature.categories), pa.array(aliases, feature.categories.type)])
    is_new = pc.invert(pc.is_in(hash_long_categories(candidate.categories), known))
    if not (feature.ordered and candidate.ordered):
        added = candidate.categories.filter(is_new)
        if feature.logical_type == NUMBER and len(feature.categories):
            # Lookup infers its precision from the vocabulary, which added categories must not change.
            precision = infer_precision(feature.categories, parse_numbers(feature.categories))
            if precision != np.float64:
                rounded = np.setdiff1d(
                    round_numbers(parse_numbers(added), precision), parse_numbers(feature.categories)
                )
                added = canonicalize_categories(pa.array(rounded[~np.isnan(rounded)]))
        return pa.concat_arrays([feature.categories, added])
    predecessors: dict[bytes, list[bytes]] = {category: [] for category in feature.categories.to_pylist()}
    pending: list[bytes] = []
    for category, is_added in zip(candidate.categories.to_pylist(), is_new.to_pylist(), strict=True):
        if category in predecessors:
            predecessors[category], pending = pending, []
        elif is_added:
            pending.append(category)
    segments = ([*inserted, category] for category, inserted in predecessors.items())
    return pa.array([*itertools.chain.from_iterable(segments), *pending], feature.categories.type)
