"""Write an exported model, and a JSON schema file that describes its input."""

import hashlib
import json
from collections.abc import Collection

from dask_ensembles.errors import InputError, format_abridged, format_suggestion, require_extra
from dask_ensembles.features.categories import has_hashed_categories
from dask_ensembles.features.schema import Feature, Schema
from dask_ensembles.io.arrow_types import DURATION, TIME_OF_DAY, TIMESTAMP
from dask_ensembles.io.location import Location
from dask_ensembles.io.output_files import check_output_path, write_with_sidecar
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.export import FORMATS
from dask_ensembles.model.export.lightgbm_text import sanitize_feature_names, serialize_lightgbm_model
from dask_ensembles.model.export.raw_trees import decode_categories
from dask_ensembles.model.tree_structure import require_additive_trees

_UNITS = {
    TIMESTAMP: "microseconds since 1970-01-01T00:00:00 UTC",
    DURATION: "microseconds",
    TIME_OF_DAY: "microseconds since midnight",
}


def check_export_format(format: str, offsets: Collection[str] = ()) -> None:
    """Raise if `format` is unknown, is not installed, or has no input for `offsets`. This needs no fitted model."""
    if format not in FORMATS:
        raise InputError(f"unknown export format {format!r}; {format_suggestion(str(format), FORMATS)}")
    if format == "lightgbm" and offsets:
        raise InputError(f"LightGBM's format has no input for {' or '.join(offsets)}; use format='onnx'")
    if format == "onnx":
        with require_extra("onnx"):
            import onnx  # noqa: F401


def get_schema_location(location: Location) -> Location:
    """Return the location of the schema file for an export at `location`."""
    return Location(location.filesystem, f"{location.path}.schema.json")


def export_ensemble(ensemble: Ensemble, format: str, location: Location) -> None:
    """Write `ensemble` in `format` to `location`, and its schema file next to it."""
    aggregator, schema = ensemble.aggregator, ensemble.aggregator.schema
    check_export_format(format, aggregator.offsets)
    require_additive_trees(ensemble, f"export to {format}")
    _check_features(schema, format)
    features = [_describe_feature(feature, schema.columns[feature.column]) for feature in schema.features]
    if format == "lightgbm":
        content = serialize_lightgbm_model(ensemble)
        for feature, name in zip(features, sanitize_feature_names(schema), strict=True):
            feature["exported_name"] = name
    else:
        from dask_ensembles.model.export.onnx_graph import serialize_onnx_model

        content = serialize_onnx_model(ensemble)
    labels = None if aggregator.classes is None else aggregator.classes.tolist()
    description = {"format": format, "features": features, "offsets": list(aggregator.offsets), "labels": labels}
    # No file system replaces two files in one step, so the digest identifies the export that a schema describes.
    description["sha256"] = hashlib.sha256(content).hexdigest()
    check_output_path(location)
    check_output_path(sidecar := get_schema_location(location))
    write_with_sidecar(location, content, sidecar, json.dumps(description, indent=1, default=str).encode())


def _check_features(schema: Schema, format: str) -> None:
    """Raise InputError if a feature uses an encoding that no export can express."""
    if names := {schema.features[i].name for encoding in schema.target_encodings for i in encoding.sources}:
        raise InputError(
            f"{format} cannot express the target statistics of {format_abridged(sorted(names))}; fit with "
            'categorical_encoding="native", or with train --export'
        )
    categorical = (feature for feature in schema.features if feature.categories is not None)
    if hashed := sorted({feature.name for feature in categorical if has_hashed_categories(feature.categories)}):
        raise InputError(
            f"{format} cannot express the long categories of {format_abridged(hashed)}, which are stored as hashes"
        )


def _describe_feature(feature: Feature, column: str) -> dict[str, object]:
    description: dict[str, object] = {"name": feature.name, "column": column, "kind": feature.logical_type}
    if feature.logical_type in _UNITS:
        description["unit"] = _UNITS[feature.logical_type]
    return description if feature.categories is None else description | {"categories": decode_categories(feature)}
