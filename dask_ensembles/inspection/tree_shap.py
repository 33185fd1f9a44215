"""Exact path-dependent SHAP values of trees.

On the path to a leaf, a feature j has `o`, 1 if the row satisfies all its split conditions and else 0, and `z`, the
fraction of the training weight that does. Feature i's contribution to the leaf value v is

    v (o_i - z_i) * the integral from 0 to 1 of the product over the other j of (z_j (1 - t) + o_j t) dt.

The integrand is a polynomial, so Gauss-Legendre quadrature is exact with half as many points as the path has features.
One depth-first traversal passes the products down and their sums up, for a tile of rows at once.
"""

import dataclasses
import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numba import uint32, uint64

from dask_ensembles.errors import InputError
from dask_ensembles.features.binned_rows import LAYOUT_MASK, LAYOUT_SHIFT, LAYOUT_WORD
from dask_ensembles.model.encoding import EncodedRows
from dask_ensembles.model.ensemble import Aggregator, Chunk, Ensemble
from dask_ensembles.model.prediction.output import SCORES, OutputColumns, OutputFormatter
from dask_ensembles.model.tree_structure import (
    compute_node_totals,
    compute_tree_depth,
    iter_trees,
    require_additive_trees,
)
from dask_ensembles.model.trees import SPLIT_FEATURE, SPLIT_LEFT, SPLIT_RULE, Trees, goes_left
from dask_ensembles.numerics.jit import compile_kernel, make_readonly

TILE_ROWS = 128


def build_shap_ensemble(ensemble: Ensemble) -> tuple[Ensemble, OutputFormatter]:
    """Return an ensemble whose predictions are the SHAP values of `ensemble`, and their formatter."""
    require_additive_trees(ensemble, "shap_values")
    fields = (getattr(ensemble.aggregator, field.name) for field in dataclasses.fields(Aggregator))
    aggregator = _ShapAggregator(*fields, explained=ensemble.aggregator)
    return Ensemble(aggregator, ensemble.chunks), _ShapOutputFormatter(aggregator, ensemble.n_trees, SCORES)


@dataclass(frozen=True, eq=False)
class _ShapAggregator(Aggregator):
    """An aggregator whose raw predictions have shape ((n_columns + 1) * n_outputs, n_rows), with base values last."""

    explained: Aggregator = dataclasses.field(kw_only=True)

    @property
    def trees_per_round(self) -> int:
        return self.explained.trees_per_round

    @functools.cached_property
    def _source_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """The offsets and the indices of each feature's source columns, in CSR form."""
        sources = self.schema.sources
        starts, columns = np.cumsum([0, *map(len, sources)]), [column for columns in sources for column in columns]
        return make_readonly(starts), make_readonly(np.array(columns))

    def make_baseline_predictions(self, n_rows: int) -> np.ndarray:
        raw_predictions = np.zeros(((len(self.schema.columns) + 1) * len(self.baseline), n_rows))
        raw_predictions[-len(self.baseline) :] = self.baseline[:, None]
        return raw_predictions

    def initialize_predictions(self, rows: EncodedRows) -> np.ndarray:
        raw_predictions = self.make_baseline_predictions(rows.n_rows)
        if rows.offsets is not None:
            raw_predictions[-len(self.baseline) :] += rows.offsets
        return raw_predictions

    def add_chunk(self, chunk: Chunk, first_tree: int, rows: EncodedRows, raw_predictions: np.ndarray) -> None:
        assert isinstance(chunk, Trees)
        n_outputs, width = len(self.baseline), self.leaf_width
        for index, tree in enumerate(iter_trees(chunk)):
            features, depth = np.unique(tree.splits[:, SPLIT_FEATURE]), compute_tree_depth(tree)
            packed_bins, layout = rows.bins.densify_features(self.schema.layout, features)
            node_weights = compute_node_totals(tree, tree.leaf_weights)
            structure = make_readonly(tree.splits), make_readonly(tree.category_bitsets), node_weights, depth
            quadrature = _compute_quadrature((min(depth, len(features)) + 1) // 2)
            inputs = layout, packed_bins, *self._source_columns
            for i in range(width):
                values, output = tree.values[:, i].astype(np.float64), index * width % n_outputs + i
                mean = _add_shap_values(*structure, values, *quadrature, *inputs, output, n_outputs, raw_predictions)
                raw_predictions[output - n_outputs] += mean

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        return (raw_predictions / n_trees if self.explained.is_average else raw_predictions).T


@dataclass(frozen=True)
class _ShapOutputFormatter(OutputFormatter):
    def format_array(self, raw_predictions: np.ndarray) -> np.ndarray:
        n_outputs = len(self.aggregator.baseline)
        values = self.aggregator.transform_predictions(raw_predictions, self.n_trees)
        return values if n_outputs == 1 else values.reshape(len(values), len(raw_predictions) // n_outputs, n_outputs)

    def format_columns(self, raw_predictions: np.ndarray) -> OutputColumns:
        classes, n_outputs = self.aggregator.classes, len(self.aggregator.baseline)
        prefixes = [*(f"shap_{name}" for name in self.aggregator.schema.columns), "base_value"]
        suffixes = [""] if classes is None or n_outputs == 1 else [f"_{label}" for label in classes.tolist()]
        names = [prefix + suffix for prefix in prefixes for suffix in suffixes]
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"two columns of SHAP values would be named {duplicates[0]!r}; pass X as an array instead")
        return dict(zip(names, self.format_array(raw_predictions).reshape(-1, len(names)).T, strict=True))


@functools.cache
def _compute_quadrature(n_points: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gauss-Legendre points and weights on [0, 1]."""
    points, weights = np.polynomial.legendre.leggauss(max(n_points, 1))
    return (points + 1) / 2, weights / 2


@compile_kernel
def _add_shap_values(
    splits: np.ndarray,  # int32 (n_splits, 4), as in `Trees`
    category_bitsets: np.ndarray,  # uint32, as in `Trees`
    node_weights: np.ndarray,  # float64 (n_nodes,), indexed like the children in `splits`
    depth: int,
    leaf_values: np.ndarray,  # float64 (n_leaves,)
    points: np.ndarray,  # float64 (n_points,), of the quadrature
    point_weights: np.ndarray,  # float64 (n_points,)
    layout: np.ndarray,  # a row per feature, which locates it in `packed_bins`
    packed_bins: np.ndarray,  # uint32 (n_words, n_rows)
    source_starts: np.ndarray,  # int64 (n_features + 1,), offsets in `sources`
    sources: np.ndarray,  # int64, the column indices of each feature
    output: int,
    n_outputs: int,
    out: np.ndarray,  # float64 ((n_columns + 1) * n_outputs, n_rows)
) -> float:
    """Add one tree's SHAP values for `output` to `out`, and return the tree's weighted mean leaf value.

    The work arrays are stacks: entry `level` belongs to the node at that depth on the current path.
    """
    if len(splits) == 0:
        return float(leaf_values[0])
    n_rows, n_points, n_levels, mean = packed_bins.shape[1], points.size, depth + 1, 0.0
    products, product_sums = np.ones((n_levels, n_points, TILE_ROWS)), np.zeros((n_levels, n_points, TILE_ROWS))
    passes, is_left = np.ones((n_levels, TILE_ROWS), np.uint8), np.zeros((n_levels, TILE_ROWS), np.uint8)
    contributions = np.zeros(TILE_ROWS)
    nodes, children_done = np.zeros(n_levels, np.int64), np.zeros(n_levels, np.int64)
    previous_levels = np.zeros(n_levels, np.int64)  # the nearest level above that tests the same feature, or 0
    # `z` of the feature that each level tests, and the fraction of the training weight that reaches the level.
    fractions, coverage = np.ones(n_levels), np.ones(n_levels)
    last_levels = np.zeros(len(layout), np.int64)  # the last level that tested each feature, or 0
    for start in range(0, n_rows, TILE_ROWS):
        size, level, mean, children_done[0] = uint64(min(TILE_ROWS, n_rows - start)), 0, 0.0, 0
        while level > 0 or children_done[0] < 2:
            node = nodes[level]
            if node >= 0 and children_done[level] < 2:
                feature, side = splits[node, SPLIT_FEATURE], children_done[level]
                if side == 0:
                    shift, mask = uint32(layout[feature, LAYOUT_SHIFT]), uint32(layout[feature, LAYOUT_MASK])
                    rule = splits[node, SPLIT_RULE]
                    word, first = layout[feature, LAYOUT_WORD], uint64(start)
                    for i in range(size):
                        is_left[level, i] = goes_left(
                            packed_bins[word, first + i] >> shift & mask, rule, category_bitsets
                        )
                    for q in range(n_points):
                        for i in range(size):
                            product_sums[level, q, i] = 0.0
                child, previous, below = splits[node, SPLIT_LEFT + side], last_levels[feature], level + 1
                ratio = node_weights[child] / node_weights[node] if node_weights[node] > 0 else 0.5
                children_done[level], children_done[below], nodes[below] = side + 1, 0, child
                previous_levels[below], last_levels[feature] = previous, below
                fractions[below], coverage[below] = fractions[previous] * ratio, coverage[level] * ratio
                for i in range(size):
                    passes[below, i] = passes[previous, i] & (is_left[level, i] ^ side)
                for q in range(n_points):
                    t = points[q]
                    fail_factor = fractions[below] * (1 - t) / (fractions[previous] * (1 - t) + t)
                    pass_factor = fail_factor + t / (fractions[previous] * (1 - t) + t)
                    for i in range(size):
                        factor = fail_factor if passes[previous, i] else ratio
                        products[below, q, i] = products[level, q, i] * (pass_factor if passes[below, i] else factor)
                level = below
                continue
            feature, previous, above = splits[nodes[level - 1], SPLIT_FEATURE], previous_levels[level], level - 1
            subtree_sums, scale = (product_sums, 1.0) if node >= 0 else (products, leaf_values[~node])
            mean += coverage[level] * scale if node < 0 else 0.0
            for i in range(size):
                contributions[i] = 0.0
            for q in range(n_points):
                # This level's (o - z) / (z (1 - t) + o t) replaces that of the feature's previous level.
                t, weight = points[q], point_weights[q]
                replaced = (1 - fractions[previous]) / (fractions[previous] * (1 - t) + t)
                pass_factor = weight * ((1 - fractions[level]) / (fractions[level] * (1 - t) + t) - replaced)
                fail_factor = weight * (-1 / (1 - t) - replaced)
                for i in range(size):
                    term, factor = subtree_sums[level, q, i] * scale, fail_factor if passes[previous, i] else 0.0
                    contributions[i] += term * (pass_factor if passes[level, i] else factor)
                    product_sums[above, q, i] += term
            source_fraction = 1 / (source_starts[feature + 1] - source_starts[feature])
            for source in range(source_starts[feature], source_starts[feature + 1]):
                row, first = sources[source] * n_outputs + output, uint64(start)
                for i in range(size):
                    out[row, first + i] += contributions[i] * source_fraction
            last_levels[feature], level = previous, above
    return mean
