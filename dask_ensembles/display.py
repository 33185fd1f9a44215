"""Format tabular results for a terminal, a notebook and JSON."""

import html
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import pandas as pd

MAX_ROWS, MAX_COLUMNS = 60, 21


class TabularResult(ABC):
    """A result that prints as titled tables."""

    @abstractmethod
    def build_tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables to display, by title."""

    def __repr__(self) -> str:
        return "\n\n".join(f"{title}\n{_format_text_table(table)}" for title, table in self.build_tables().items())

    def _repr_html_(self) -> str:
        tables = self.build_tables().items()
        return "".join(f"<h4>{html.escape(title)}</h4>{format_html_table(table)}" for title, table in tables)


def _format_text_table(table: pd.DataFrame) -> str:
    if table.columns.empty:
        return "\n".join(map(escape_unprintable, table.index))
    return str(_format_values(table).to_string(max_rows=MAX_ROWS, max_cols=MAX_COLUMNS))


def format_html_table(table: pd.DataFrame) -> str:
    """Return `table` as escaped HTML, truncated to `MAX_ROWS` and `MAX_COLUMNS`."""
    return str(_format_values(table).to_html(max_rows=MAX_ROWS, max_cols=MAX_COLUMNS, border=0, escape=True))


def _format_values(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype(object).map(format_value).rename(index=escape_unprintable, columns=escape_unprintable)


def format_value(value: object) -> str:
    """Format a number with five significant digits or as an integer, NaN as "", and anything else as escaped text."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return escape_unprintable(value)
    return "" if math.isnan(value) else f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:,.5g}"


def escape_unprintable(value: object) -> str:
    """Return `str(value)` with control characters escaped, as they would corrupt a terminal or an SVG figure."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def convert_to_json[K](mapping: Mapping[K, object]) -> dict[str, object]:
    """Return `mapping` with JSON-compatible contents: non-finite floats become None, and unknown objects strings."""
    return {str(key): _convert_json_value(value) for key, value in mapping.items()}


def _convert_json_value(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return _convert_json_value(value.tolist())
    if isinstance(value, Mapping):
        return convert_to_json(value)
    if isinstance(value, list | tuple):
        return [_convert_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
