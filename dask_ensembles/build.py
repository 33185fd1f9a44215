"""Digests of the package's source, for version checks between processes and for kernel cache keys."""

import ast
import functools
import hashlib
import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path

_ROOT = Path(__file__).parent
# Parsing only these statements, not whole modules, keeps the import of the package fast.
_IMPORT_STATEMENT = re.compile(
    r"^[ \t]*(?:lazy[ \t]+)?((?:from[ \t]+[\w.]+[ \t]+)?import[ \t]+(?:\([^)]*\)|[\w., *]+(?=#|$)))", re.MULTILINE
)


@functools.cache
def _list_modules() -> dict[str, Path]:
    """Return the source file of each module of the package, by its dotted name."""
    return {
        ".".join(path.parts[len(_ROOT.parts) - 1 :]).removesuffix(".py").removesuffix(".__init__"): path
        for path in _ROOT.rglob("*.py")
    }


@functools.cache
def _read_source(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _hash_sources(paths: Iterable[Path]) -> str:
    return hashlib.sha256("".join(map(_read_source, sorted(paths, key=str))).encode()).hexdigest()[:12]


@functools.cache
def compute_source_digest() -> str:
    """Return a digest that differs between any two versions of the source, released or not."""
    return _hash_sources(_list_modules().values())


@functools.cache
def _find_direct_imports(path: Path) -> frozenset[Path]:
    """Return the source files of this package that the module at `path` imports, at any indentation."""
    package = ".".join(path.parts[len(_ROOT.parts) - 1 : -1])
    names: list[str] = []
    for statement in ast.parse("\n".join(_IMPORT_STATEMENT.findall(_read_source(path)))).body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            module = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
            names += [module, *(f"{module}.{alias.name}" for alias in statement.names)]
    return frozenset(_list_modules()[name] for name in names if name in _list_modules())


def find_imported_modules(path: Path) -> set[Path]:
    """Return `path` and the source files of this package that it imports, directly or transitively."""
    visited, pending = {path}, [path]
    while pending:
        imported = _find_direct_imports(pending.pop()) - visited
        visited |= imported
        pending += imported
    return visited


@functools.cache
def compute_module_digest(path: Path) -> str:
    """Return a digest of the module at `path` and of everything that it imports from this package."""
    return _hash_sources(find_imported_modules(path))
