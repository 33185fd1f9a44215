"""Lookup of columns by name or position."""

import numpy as np
import pytest

from dask_ensembles import InputError
from dask_ensembles.features.schema import Schema

SCHEMA = Schema(["age", "town", "0"], True, [], {})


@pytest.mark.parametrize(
    ("columns", "expected"), [("town", [1]), (np.int64(1), [1]), (["town", "age"], [1, 0]), ([0, 1], [2, 1])]
)
def test_column_names_take_precedence_over_positions(columns, expected):
    assert SCHEMA.get_column_indices(columns, "features") == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("Town", "features names 'Town'.*did you mean 'town'"),
        (3, "features names 3"),
        (-1, "features names -1"),
        ([], "features must be non-empty"),
        (["town", 1], "no duplicates"),
    ],
)
def test_invalid_columns_raise_with_parameter_name(columns, message):
    with pytest.raises(InputError, match=message):
        SCHEMA.get_column_indices(columns, "features")
