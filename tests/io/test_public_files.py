"""Apache's collection of Parquet files from many writers, with DuckDB's reading of them as the oracle."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dask_ensembles import InputError, RandomForestRegressor
from tests.support import PUBLIC_DATA_DIRECTORY, assert_same_model, get_public_data_path

NAMES = sorted(path.name for path in PUBLIC_DATA_DIRECTORY.glob("parquet-files/*.parquet")) or ["(absent)"]
pytestmark = pytest.mark.filterwarnings("ignore::dask_ensembles.DataWarning")


def read_reference_table(path):
    try:
        return pa.table(duckdb.read_parquet(str(path)))
    except duckdb.Error:  # DuckDB has no Hadoop LZ4
        return pq.read_table(path)


@pytest.mark.parametrize("name", NAMES)
def test_file_matches_reference_reader_or_error_names_the_column(name):
    path = get_public_data_path(f"parquet-files/{name}")
    expected, dropped = read_reference_table(path), []
    y = np.arange(float(len(expected)))

    def fit_forest(data):
        return RandomForestRegressor(3, max_bins=2_000, random_state=0).fit(data, y, drop=dropped)

    for column in expected.schema:
        if pa.types.is_map(column.type) or (pa.types.is_list(column.type) and name.startswith("datapage_v2")):
            with pytest.raises(InputError, match=f"column '{column.name}' of .*{name}"):
                fit_forest(path)
            dropped.append(column.name)
    if not len(expected):
        with pytest.raises(InputError, match="no rows"):
            fit_forest(path)
    elif name != "int96_from_spark.parquet":  # DuckDB misreads it too; see the next test
        assert_same_model(fit_forest(path), fit_forest(expected))


def test_extreme_spark_int96_timestamps():
    path = get_public_data_path("parquet-files/int96_from_spark.parquet")
    [feature] = RandomForestRegressor(1).fit(path, np.arange(6)).ensemble_.aggregator.schema.features
    expected = np.sort([1704141296123456, 1704070800000000, 253402225200000000, 1735599600000000, 9089380393200000000])
    np.testing.assert_allclose(feature.edges, expected[:-1] / 2 + expected[1:] / 2, rtol=1e-15)
