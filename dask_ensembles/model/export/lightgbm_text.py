"""Export to LightGBM's text format, version 4."""

import json
import re
from collections.abc import Iterable, Mapping

import numpy as np

from dask_ensembles.errors import InputError
from dask_ensembles.features.schema import Feature, Schema
from dask_ensembles.model.ensemble import Aggregator, Ensemble
from dask_ensembles.model.export.raw_trees import RawTree, decode_categories, iter_raw_trees
from dask_ensembles.model.tree_structure import compute_node_totals
from dask_ensembles.model.trees import SPLIT_FEATURE

_CATEGORICAL, _MISSING_GOES_LEFT, _NAN_IS_MISSING = 1, 2, 8  # the bits of `decision_type`
_ZERO_THRESHOLD = float(np.float32(1e-35))
_MAX_TOTAL_COUNT = 2**30


def serialize_lightgbm_model(ensemble: Ensemble) -> bytes:
    """Return an additive `ensemble` as the content of a LightGBM model file."""
    aggregator, schema = ensemble.aggregator, ensemble.aggregator.schema
    trees = [_format_tree(index, tree, schema) for index, tree in enumerate(iter_raw_trees(ensemble))]
    header = {
        "version": "v4",
        "num_class": len(aggregator.baseline),
        "num_tree_per_iteration": len(aggregator.baseline),
        "label_index": 0,
        "max_feature_idx": len(schema.features) - 1,
        "objective": _select_objective(aggregator),
        "feature_names": sanitize_feature_names(schema),
        "feature_infos": map(_format_feature_info, schema.features),
        "tree_sizes": map(len, trees),
    }
    categorical = [feature for feature in schema.features if feature.categories is not None]
    footer = f"end of trees\n\npandas_categorical:{json.dumps(list(map(decode_categories, categorical)))}\n"
    return f"tree\n{_format_fields(header)}\n{''.join(trees)}{footer}".encode()


def sanitize_feature_names(schema: Schema) -> list[str]:
    """Return unique feature names without spaces or JSON punctuation, which LightGBM rejects."""
    names: dict[str, None] = {}
    for feature in schema.features:
        name = re.sub(r"[^\w.-]", "_", feature.name) or "_"
        while name in names:
            name += "_"
        names[name] = None
    return list(names)


def _select_objective(aggregator: Aggregator) -> str:
    """Return an objective with the same link function, which is all that prediction uses."""
    n_outputs = len(aggregator.baseline)
    if aggregator.link == "logit":
        return "binary sigmoid:1" if n_outputs == 1 else f"multiclass num_class:{n_outputs}"
    return "poisson" if aggregator.link == "log" else "regression" if n_outputs == 1 else "custom"


def _format_feature_info(feature: Feature) -> str:
    """Return the feature's entry in `feature_infos`: its category codes, or its range."""
    if feature.categories is not None and not feature.ordered:
        return ":".join(map(str, range(-1, len(feature.categories))))
    values = feature.edges.tolist() if feature.categories is None else range(len(feature.categories))
    return f"[{values[0]}:{values[-1]}]" if values else "[0:0]"


def _format_fields(fields: Mapping[str, object]) -> str:
    return "".join(f"{name}={_format_value(value)}\n" for name, value in fields.items())


def _format_value(value: object) -> str:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return str(value)
    return " ".join(map(str, value.tolist() if isinstance(value, np.ndarray) else value))


def _format_tree(index: int, raw: RawTree, schema: Schema) -> str:
    """Return the section of the model file for tree `index`."""
    tree, n_splits = raw.tree, len(raw.conditions)
    thresholds, decision_types, bitsets = list[float](), [], list[np.ndarray]()
    for condition, feature in zip(raw.conditions, tree.splits[:, SPLIT_FEATURE].tolist(), strict=True):
        flags = _NAN_IS_MISSING | (_MISSING_GOES_LEFT if condition.missing_is_true else 0)
        if (codes := condition.category_codes) is not None:
            flags |= _CATEGORICAL
            thresholds.append(len(bitsets))
            bitsets.append(np.bincount(codes >> 5, 2.0 ** (codes & 31), 1).astype(np.int64))
        elif np.nextafter(0, 1) < abs(condition.threshold) <= _ZERO_THRESHOLD:
            raise InputError(
                f"LightGBM reads values as small as {condition.threshold:g} as zero, but the model splits "
                f"{schema.features[feature].name!r} there; rescale the column, or export to onnx"
            )
        else:
            thresholds.append(condition.threshold)
        decision_types.append(flags)
    counts = _convert_to_counts(tree.leaf_weights.astype(np.float64))
    rows, weights, sums = (
        compute_node_totals(tree, values)[:n_splits] for values in (counts, tree.leaf_weights, counts * raw.values)
    )
    fields = {
        "Tree": index,
        "num_leaves": n_splits + 1,
        "num_cat": len(bitsets),
        "split_feature": tree.splits[:, SPLIT_FEATURE],
        "split_gain": map("{:.7g}".format, tree.gains.tolist()),
        "threshold": thresholds,
        "decision_type": decision_types,
        "left_child": raw.true_children,
        "right_child": raw.false_children,
        "leaf_value": raw.values,
        "leaf_weight": tree.leaf_weights,
        "leaf_count": counts,
        "internal_value": map("{:.7g}".format, (sums / rows).tolist()),
        "internal_weight": weights,
        "internal_count": rows.astype(np.int64),
    }
    if bitsets:
        fields |= {"cat_boundaries": np.cumsum([0, *map(len, bitsets)]), "cat_threshold": np.concatenate(bitsets)}
    return _format_fields(fields | {"is_linear": 0, "shrinkage": 1}) + "\n\n"


def _convert_to_counts(weights: np.ndarray) -> np.ndarray:
    """Return positive 32-bit counts proportional to `weights`. SHAP values computed from the export use them."""
    if (weights != np.rint(weights)).any() or not weights.all() or weights.sum() > _MAX_TOTAL_COUNT:
        weights = weights * (_MAX_TOTAL_COUNT / (weights.sum() or 1))
    return np.asarray(np.maximum(np.rint(weights), 1), np.int64)
