"""Store public classes as `dask_ensembles.<name>`, so that moving a module breaks no pickle or model file."""

import io
import json
import sys
import zipfile
from typing import Self

from dask_ensembles.model.serialization.file_format import Document

PACKAGE = "dask_ensembles"


def set_public_module[T](cls: type[T]) -> type[T]:
    """Make pickle and skops refer to `cls` through the top-level package. Use it as a class decorator."""
    # Assigning `__module__` deletes `__firstlineno__`, which `inspect.getsource` needs, so that is restored after it.
    attributes = {"__module__": _PublicModuleName(cls.__module__), "__firstlineno__": vars(cls)["__firstlineno__"]}
    for name, value in attributes.items():
        setattr(cls, name, value)
    return cls


class _PublicModuleName(str):
    """The string "dask_ensembles", which as a key of `sys.modules` selects the module that defines a class.

    Pickle and skops store the text of `__module__`, whereas `inspect` looks it up to find the source file. With a
    plain string, either stored objects would name an internal module, or `inspect.getsource` would fail.
    """

    _defining_module: str

    def __new__(cls, defining_module: str) -> Self:
        name = super().__new__(cls, PACKAGE)
        name._defining_module = defining_module
        return name

    def __hash__(self) -> int:
        return hash(self._defining_module)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (PACKAGE, self._defining_module)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (PACKAGE,)


class LegacyRecord:
    """The fields of an instance of an internal class of release 0.1.0, which stored such classes by name."""


def migrate_skops_archive(content: bytes) -> bytes:
    """Rename the classes of release 0.1.0 in a skops archive. Nothing is imported or constructed.

    Public classes get their public names. Internal ones become `LegacyRecord` or `tuple`, which hold only data and
    which the estimator's `__setstate__` converts and validates.
    """
    with zipfile.ZipFile(io.BytesIO(content)) as source:
        if f'"{PACKAGE}.'.encode() not in (schema := source.read("schema.json")):
            return content
        schema = json.dumps(json.loads(schema, object_hook=_migrate_node)).encode()
        with zipfile.ZipFile(output := io.BytesIO(), "w") as destination:
            for name in dict.fromkeys(source.namelist()):
                destination.writestr(name, schema if name == "schema.json" else source.read(name))
    return output.getvalue()


def _migrate_node(node: Document) -> Document:
    if str(node.get("__module__")).startswith(f"{PACKAGE}."):
        if node.get("__loader__") == "TupleNode":
            return node | {"__module__": "builtins", "__class__": "tuple"}
        if node.get("__loader__") == "ObjectNode":
            is_public = node["__class__"] in sys.modules[PACKAGE].__all__
            return node | (
                {"__module__": PACKAGE} if is_public else {"__module__": __name__, "__class__": "LegacyRecord"}
            )
    return node
