"""Read pickles and skops members from release 0.1.0, which name that release's internal classes and fields.

Internal classes are loaded as plain records. The strings here are that release's names, and never change.
"""

from typing import IO

from joblib.numpy_pickle import NumpyUnpickler

import dask_ensembles
from dask_ensembles.errors import ModelFileError
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.serialization.codec import TREE_KEYS, deserialize_ensemble, encode_categories, encode_labels
from dask_ensembles.model.serialization.file_format import Document
from dask_ensembles.model.serialization.public_names import LegacyRecord

_FEATURE_KEYS = "name", "column", "kind", "edges", "ordered", "sparse"
_TARGET_ENCODING_KEYS = "sources", "keys", "bins", "n_bins", "origin"
_AGGREGATOR_KEYS = "combination", "baseline", "offsets", "weights", "methods", "passthrough", "method", "threshold"
_CONSTRUCTOR_ARGUMENTS = {
    "Evaluation": ("n_rows", "metrics", "constant", "bounds", "labels", "confusion", "threshold", "curves"),
    "CrossValidation": ("folds", "pooled", "estimators"),
}


def load_legacy_pickle(stream: IO[bytes], source_name: str) -> object:
    """Unpickle a pickle or joblib file, which runs any code in it, and upgrade this package's objects inside."""
    from joblib.numpy_pickle_utils import _validate_fileobject_and_memmap  # private, so only this function needs it

    try:
        with _validate_fileobject_and_memmap(stream, source_name) as (decompressed, _):
            unpickler = _RecordUnpickler(source_name, decompressed, ensure_native_byte_order=True)
            result = unpickler.load()
        for instance in unpickler.memo.values() if unpickler.has_legacy_names else ():
            cls = type(instance)
            if cls.__module__ == "dask_ensembles" and (keys := _CONSTRUCTOR_ARGUMENTS.get(cls.__name__)):
                # In place, because other objects refer to it. Estimators upgrade themselves in `__setstate__`.
                cls.__init__(instance, *[vars(instance).pop(key) for key in keys])
    except Exception as error:  # a pickle can raise anything
        raise ModelFileError(f"Cannot unpickle {source_name}: {error!r}") from error
    return result


class _RecordUnpickler(NumpyUnpickler):
    """An unpickler that maps the release's classes to today's public classes, or to records."""

    has_legacy_names = False

    def find_class(self, module: str, name: str) -> object:
        if not module.startswith("dask_ensembles."):
            return super().find_class(module, name)
        self.has_legacy_names = True
        if name in dask_ensembles.__all__:
            return getattr(dask_ensembles, name)
        return _TupleRecord if name in ("Trees", "Member") else LegacyRecord


class _TupleRecord(tuple[object, ...]):
    """An instance of one of the release's named tuples."""

    def __new__(cls, *fields: object) -> _TupleRecord:
        return super().__new__(cls, fields)


def upgrade_ensemble(record: LegacyRecord) -> Ensemble:
    """Convert the release's `ensemble_` attribute, and validate it as a model file is validated."""
    return deserialize_ensemble(_convert_ensemble(record), lambda member: member)


def _convert_ensemble(record: LegacyRecord) -> Document:
    """Return the version 1 document of an ensemble, with third-party members left as objects."""
    fields = vars(record)
    return {"head": _convert_aggregator(fields["head"]), "trees": list(map(_convert_chunk, fields["chunks"]))}


def _convert_aggregator(record: LegacyRecord) -> Document:
    fields = vars(record)
    return _select_fields(record, _AGGREGATOR_KEYS) | {
        "schema": _convert_schema(fields["schema"]),
        "classes": None if fields["classes"] is None else encode_labels(fields["classes"]),
        "members": [[name, _convert_aggregator(member), count] for name, member, count in fields.get("members", ())],
    }


def _convert_schema(record: LegacyRecord) -> Document:
    fields = vars(record)
    return _select_fields(record, ("columns", "named", "positions")) | {
        "features": [
            _select_fields(feature, _FEATURE_KEYS) | {"levels": encode_categories(vars(feature)["levels"])}
            for feature in fields["features"]
        ],
        "list_widths": list(fields["list_widths"].items()),
        "statistics": [_select_fields(encoding, _TARGET_ENCODING_KEYS) for encoding in fields["statistics"]],
    }


def _convert_chunk(record: LegacyRecord | tuple[object, ...]) -> Document:
    if isinstance(record, tuple):
        return dict(zip(TREE_KEYS, record, strict=True))
    model, common = vars(record)["model"], _select_fields(record, ("features", "n_bytes"))
    if not isinstance(model, LegacyRecord):
        return common | {"skops": model}
    if "coef_" in vars(model):
        return common | {"linear": _select_fields(model, ("coef_", "intercept_", "classes_"))}
    return common | {"ensemble": _convert_ensemble(model)}


def _select_fields(record: LegacyRecord, keys: tuple[str, ...]) -> Document:
    return {key: vars(record)[key] for key in keys if key in vars(record)}
