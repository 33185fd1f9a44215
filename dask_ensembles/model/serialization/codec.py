"""Convert an ensemble to and from the document in a model file, validating everything that reaches a kernel.

Every key is a string literal, because keys are part of the file format and field names are not.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dask_ensembles.features.schema import Feature, Schema
from dask_ensembles.features.target_encoding import TargetEncoding
from dask_ensembles.io.arrow_types import convert_labels_to_arrow, convert_to_python
from dask_ensembles.io.ipc import deserialize_table, serialize_table
from dask_ensembles.limits import MAX_BINS
from dask_ensembles.model import aggregators, composite
from dask_ensembles.model.ensemble import Aggregator, Chunk, Ensemble
from dask_ensembles.model.external import EXTERNAL, ExternalAggregator, ExternalMember, LinearModel
from dask_ensembles.model.serialization.external import deserialize_external, serialize_external
from dask_ensembles.model.serialization.file_format import Document
from dask_ensembles.model.trees import Trees

type MemberEncoder = Callable[[object], object]
type MemberDecoder = Callable[[Any], object]
type EncodedLabels = np.ndarray | list[object] | dict[str, np.ndarray]

TREE_KEYS = "starts", "splits", "gains", "level_sets", "values", "leaf_weights"  # in the field order of `Trees`


def serialize_ensemble(ensemble: Ensemble, encode_member: MemberEncoder = serialize_external) -> Document:
    """Return the document of `ensemble`. `encode_member` returns the stored form of a third-party estimator."""
    chunks = [_encode_chunk(chunk, encode_member) for chunk in ensemble.chunks]
    return {"head": _encode_aggregator(ensemble.aggregator), "trees": chunks}


def deserialize_ensemble(document: Document, decode_member: MemberDecoder = deserialize_external) -> Ensemble:
    """Build and validate an ensemble. `decode_member` is the inverse of the `encode_member` that wrote `document`."""
    aggregator = _decode_aggregator(document["head"])
    chunks = [_decode_chunk(entry, decode_member) for entry in document["trees"]]
    aggregator.validate_chunks(chunks)
    return Ensemble(aggregator, chunks)


def _encode_aggregator(aggregator: Aggregator) -> Document:
    document: Document = {
        "schema": serialize_schema(aggregator.schema),
        "classes": None if aggregator.classes is None else encode_labels(aggregator.classes),
        "combination": aggregator.aggregation_type,
        "baseline": aggregator.baseline,
        "offsets": aggregator.offsets,
    }
    if isinstance(aggregator, composite.CompositeAggregator):
        document["members"] = [[name, _encode_aggregator(member), count] for name, member, count in aggregator.members]
    match aggregator:
        case composite.VotingAggregator() | aggregators.WeightedMedianAggregator():
            document["weights"] = aggregator.weights
        case composite.StackingAggregator():
            document |= {"methods": aggregator.methods, "passthrough": aggregator.passthrough}
        case ExternalAggregator():
            document["method"] = aggregator.method
            if aggregator.transform_output != "default":
                document["transform_output"] = aggregator.transform_output
        case aggregators.IsolationAggregator():
            document["threshold"] = aggregator.threshold
    return document


def _decode_aggregator(entry: Document) -> Aggregator:
    schema, aggregation_type = deserialize_schema(entry["schema"]), entry["combination"]
    classes = None if entry["classes"] is None else decode_labels(entry["classes"])
    common = schema, classes, aggregation_type, entry["baseline"].astype(np.float64), dict(entry["offsets"])
    members = [
        composite.CompositeMember(str(name), _decode_aggregator(member), int(n_trees))
        for name, member, n_trees in entry.get("members", [])
    ]
    match aggregation_type:
        case composite.SOFT_VOTE | composite.HARD_VOTE:
            return composite.VotingAggregator(*common, members, entry["weights"])
        case composite.STACK:
            return composite.StackingAggregator(*common, members, entry["methods"], entry["passthrough"])
        case aggregators.VOTES:
            return aggregators.WeightedVoteAggregator(*common)
        case aggregators.MEDIAN:
            return aggregators.WeightedMedianAggregator(*common, entry["weights"])
        case aggregators.ISOLATION:
            return aggregators.IsolationAggregator(*common, entry["threshold"])
    if aggregation_type == EXTERNAL:
        return ExternalAggregator(*common, entry["method"], entry.get("transform_output", "default"))
    if aggregation_type not in aggregators.ADDITIVE_AGGREGATORS:
        raise ValueError(f"it has the unknown aggregation type {aggregation_type!r}")
    return aggregators.ADDITIVE_AGGREGATORS[aggregation_type](*common)


def _encode_chunk(chunk: Chunk, encode_member: MemberEncoder) -> Document:
    if isinstance(chunk, Trees):
        return dict(zip(TREE_KEYS, chunk, strict=True))
    assert isinstance(chunk, ExternalMember)
    model, common = chunk.model, {"features": chunk.features, "n_bytes": chunk.n_bytes}
    if chunk.class_indices is not None:
        common["class_indices"] = chunk.class_indices
    if isinstance(model, LinearModel):
        return common | {"linear": {"coef_": model.coef_, "intercept_": model.intercept_, "classes_": model.classes_}}
    if isinstance(model, Ensemble):
        return common | {"ensemble": serialize_ensemble(model, encode_member)}
    return common | {"skops": encode_member(model)}


def _decode_chunk(entry: Document, decode_member: MemberDecoder) -> Chunk:
    if "features" not in entry:
        return Trees(*(entry[key] for key in TREE_KEYS))
    if "skops" in entry:
        model = decode_member(entry["skops"])
    elif "linear" in entry:
        model = LinearModel(*(entry["linear"][key] for key in ("coef_", "intercept_", "classes_")))
    else:
        model = deserialize_ensemble(entry["ensemble"], decode_member)
    class_indices = entry["class_indices"].astype(np.int64).reshape(-1) if "class_indices" in entry else None
    return ExternalMember(model, entry["features"].astype(np.int64).reshape(-1), int(entry["n_bytes"]), class_indices)


def serialize_schema(schema: Schema) -> Document:
    """Return the document of `schema`."""
    return {
        "columns": schema.columns,
        "named": schema.has_column_names,
        "positions": schema.positions,
        "features": list(map(_encode_feature, schema.features)),
        "list_widths": list(schema.list_widths.items()),
        "statistics": list(map(_encode_target_encoding, schema.target_encodings)),
    }


def deserialize_schema(document: Document) -> Schema:
    """Build and validate a schema."""
    columns, positions = list(map(str, document["columns"])), list(map(str, document["positions"]))
    features = [_decode_feature(entry, len(columns)) for entry in document["features"]]
    if not features:
        raise ValueError("it has no features")
    encodings = [_decode_target_encoding(entry, features) for entry in document["statistics"]]
    return Schema(columns, bool(document["named"]), features, dict(document["list_widths"]), positions, encodings)


def _encode_feature(feature: Feature) -> Document:
    return {
        "name": feature.name,
        "column": feature.column,
        "kind": feature.logical_type,
        "edges": feature.edges,
        "levels": encode_categories(feature.categories),
        "ordered": feature.ordered,
        "sparse": feature.sparse,
    }


def encode_categories(categories: pa.Array | None) -> list[str] | None:
    """Return binary `categories` as strings, in which invalid UTF-8 is escaped reversibly."""
    return None if categories is None else [value.decode(errors="surrogateescape") for value in categories.to_pylist()]


def _decode_feature(entry: Document, n_columns: int) -> Feature:
    if (categories := entry["levels"]) is not None:
        categories = pa.array([value.encode(errors="surrogateescape") for value in categories], pa.large_binary())
    edges = entry["edges"].astype(np.float64).reshape(-1)
    ordered, sparse = bool(entry["ordered"]), bool(entry["sparse"]) and categories is None
    feature = Feature(str(entry["name"]), int(entry["column"]), entry["kind"], edges, categories, ordered, sparse)
    is_ascending = np.isfinite(edges).all() and (edges[:-1] < edges[1:]).all()
    if not is_ascending or feature.n_bins > (256 if sparse else MAX_BINS + 1) or not 0 <= feature.column < n_columns:
        raise ValueError(f"the feature {feature.name!r} has invalid bins")
    return feature


def _encode_target_encoding(encoding: TargetEncoding) -> Document:
    return {
        "sources": encoding.sources,
        "keys": encoding.keys,
        "bins": encoding.bins,
        "n_bins": encoding.n_bins,
        "origin": encoding.fingerprint,
    } | ({"source_bin_counts": encoding.source_bin_counts} if encoding.source_bin_counts else {})


def _decode_target_encoding(entry: Document, features: Sequence[Feature]) -> TargetEncoding:
    keys, bins, n_bins = entry["keys"].astype(np.uint32).reshape(-1), entry["bins"].astype(np.uint8), entry["n_bins"]
    sources, bin_counts = tuple(map(int, entry["sources"])), tuple(map(int, entry.get("source_bin_counts", ())))
    if bins.shape != (len(n_bins), len(keys) + 1) or not ((bins < n_bins[:, None]).all() and (n_bins <= 256).all()):
        raise ValueError("a target encoding has invalid bins")
    if not sources or len(bin_counts) not in (0, len(sources)) or any(i < 0 or features[i].sparse for i in sources):
        raise ValueError(f"a target encoding has the invalid source features {sources}")
    return TargetEncoding(sources, keys, bins, n_bins.astype(np.int64), str(entry["origin"]), bin_counts)


def encode_labels(labels: np.ndarray) -> EncodedLabels:
    """Encode numbers as an array, strings as a list, and other labels, such as dates, as an Arrow IPC stream."""
    if labels.dtype != object:
        return labels
    if all(isinstance(label, str) for label in labels):
        return list(labels)
    array = convert_labels_to_arrow(labels)
    if all(getattr(label, "unit", None) == "ns" for label in labels):  # only this unit decodes to pandas' types
        is_timestamp = pa.types.is_timestamp(array.type)
        array = array.cast(pa.timestamp("ns", array.type.tz) if is_timestamp else pa.duration("ns"))
    return {"arrow": serialize_table(pa.table({"labels": array}))}


def decode_labels(encoded: EncodedLabels) -> np.ndarray:
    """Invert `encode_labels`."""
    if isinstance(encoded, dict):
        table = deserialize_table(encoded["arrow"].tobytes())
        table.validate(full=True)
        encoded = convert_to_python(table["labels"].combine_chunks())
    return np.array(encoded, object if isinstance(encoded, list) else None).reshape(-1)
