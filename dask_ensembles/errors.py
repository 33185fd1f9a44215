"""The exceptions and warnings of the package, and helpers that format their messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Invalid data or an invalid argument."""


class MixedTypesError(InputError, TypeError):
    """A column that contains values of incompatible types."""


class DataChangedError(InputError):
    """Input data that changed between two reads."""


class DivergenceError(InputError):
    """A float32 overflow in the gradients."""


class ModelFileError(ValueError):
    """A model file or checkpoint that is corrupt, has a newer format version, or belongs to a different fit."""


class ClusterError(RuntimeError):
    """An unrecoverable failure of the Dask cluster."""


class DataWarning(UserWarning):
    """A warning that some of the data was handled in a possibly unexpected way."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return an error message suffix with the closest matches to `name`, or with `valid_names` if none is close."""
    names = list(valid_names)
    by_lowercase = {candidate.lower(): candidate for candidate in names}
    if matches := [by_lowercase[match] for match in difflib.get_close_matches(name.lower(), by_lowercase)]:
        return f"did you mean {' or '.join(map(repr, matches))}?"
    return f"the choices are {format_abridged(names)}"


def format_abridged(values: Iterable[object], max_count: int = 12) -> str:
    """Join the reprs of the first `max_count` values, followed by the count of the omitted ones."""
    reprs = [repr(value) for value in values]
    suffix = f" and {len(reprs) - max_count:,} more" if len(reprs) > max_count else ""
    return ", ".join(reprs[:max_count]) + suffix


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn a ModuleNotFoundError in the `with` block into an ImportError that says to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise ImportError(f'{package} is not installed; run: pip install "dask-ensembles[{extra}]"') from error
