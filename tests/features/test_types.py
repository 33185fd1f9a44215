"""A column produces the same model whatever its storage type."""

import decimal

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from dask_ensembles import GradientBoostingRegressor, InputError, RandomForestRegressor, load
from dask_ensembles.features import bin_edges, bin_mapper
from dask_ensembles.limits import MAX_FEATURES
from dask_ensembles.numerics.jit import make_readonly
from tests.support import assert_same_model, write_shards

N_ROWS = 300
CODES = pa.array([None if i % 11 == 0 else i * 7 % 20 for i in range(N_ROWS)])
Y = np.cos(CODES.fill_null(31).to_numpy())
TEXTS = pa.array([None if code is None else f"né {code}" for code in CODES.to_pylist()])
SECONDS = pa.array([None if code is None else code * 86_400 for code in CODES.to_pylist()])
TIMESTAMPS, DURATIONS = SECONDS.cast(pa.timestamp("s")), SECONDS.cast(pa.duration("s"))
TIMES = CODES.cast(pa.int32()).cast(pa.time32("s"))
NUMBER_TYPES = ["int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64"]
VARIANTS = [
    *((CODES, CODES.cast(name)) for name in NUMBER_TYPES),
    (CODES, CODES.cast(pa.decimal128(22, 2))),
    (CODES, CODES.cast(pa.decimal256(50, 2))),
    (CODES, pa.array(CODES.to_numpy(zero_copy_only=False))),
    (pa.array(Y > 0).cast(pa.int64()), pa.array(Y > 0)),
    *((TEXTS, TEXTS.cast(dtype)) for dtype in (pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())),
    (TEXTS, TEXTS.cast(pa.binary_view())),
    (TEXTS, TEXTS.dictionary_encode()),
    (TEXTS, TEXTS.dictionary_encode(null_encoding="encode")[::1]),
    *(
        (TIMESTAMPS, TIMESTAMPS.cast(pa.timestamp(unit, zone)))
        for unit in ("ms", "us", "ns")
        for zone in (None, "Asia/Tokyo")
    ),
    (TIMESTAMPS, TIMESTAMPS.cast(pa.date32())),
    (TIMESTAMPS, TIMESTAMPS.cast(pa.date64())),
    *((DURATIONS, DURATIONS.cast(pa.duration(unit))) for unit in ("ms", "ns")),
    *((TIMES, TIMES.cast(dtype)) for dtype in (pa.time32("ms"), pa.time64("us"), pa.time64("ns"))),
]


def fit_regressor(*arguments, **options):
    return GradientBoostingRegressor(3, min_samples_leaf=1, learning_rate=1).fit(*arguments, **options)


@pytest.mark.parametrize(("canonical", "variant"), VARIANTS, ids=lambda array: str(array.type))
def test_storage_type_does_not_change_the_model(canonical, variant, tmp_path):
    canonical, other = pa.table({"a": canonical, "y": Y}), pa.table({"y": Y, "a": variant})
    reference = fit_regressor(canonical, "y")
    assert np.corrcoef(reference.predict(canonical), Y)[0, 1] > 0.8
    assert_same_model(fit_regressor(other, "y"), reference)
    np.testing.assert_array_equal(reference.predict(other), reference.predict(canonical))
    if not (pa.types.is_dictionary(variant.type) and variant.dictionary.null_count):  # which Parquet cannot hold
        assert_same_model(fit_regressor(write_shards(tmp_path, canonical[:100], other[100:]), "y"), reference)


@pytest.mark.parametrize("dtype", ["Int8", "UInt64", "Float32", "int16[pyarrow]", "object", "Sparse[float]"])
def test_pandas_numbers(dtype):
    frame = pd.DataFrame({"a": CODES.to_pandas()})
    assert_same_model(fit_regressor(frame.astype(dtype), Y), fit_regressor(frame, Y))


@pytest.mark.parametrize("dtype", ["object", "string[python]", "string[pyarrow]", "category"])
def test_pandas_text(dtype):
    assert_same_model(
        fit_regressor(pd.DataFrame({"a": TEXTS.to_pandas()}).astype(dtype), Y), fit_regressor(pa.table({"a": TEXTS}), Y)
    )


def test_polars_frames(table):
    frame = polars.from_pandas(table).with_columns(polars.col("town").cast(polars.Categorical))
    for variant in (frame, frame.lazy()):
        assert_same_model(fit_regressor(variant, "x"), fit_regressor(table, "x"))
    assert_same_model(fit_regressor(frame.drop("x"), frame["x"]), fit_regressor(table, "x"))


def test_sparse_entries_are_zeros_and_masked_ones_missing():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_ROWS, 4)) * rng.choice([0, 1, np.nan], (N_ROWS, 4))
    reference = fit_regressor(X, Y)
    masked = np.ma.array(np.nan_to_num(X, nan=7), mask=np.isnan(X))
    for variant in (scipy.sparse.csr_matrix(X), scipy.sparse.coo_array(X), masked, X.tolist(), X.astype(">f8")):
        assert_same_model(fit_regressor(variant, Y), reference)
        np.testing.assert_array_equal(reference.predict(variant), reference.predict(X))


def test_infinities_are_values_and_nan_is_missing():
    x = np.tile([-np.inf, -1e308, 0, 1e308, np.inf, np.nan], 5)[:, None]
    y = np.tile(np.arange(6.0), 5)
    np.testing.assert_allclose(RandomForestRegressor(1, bootstrap=False).fit(x, y).predict(x), y)


def test_adjacent_floats_reach_separate_leaves(tmp_path):
    third = np.float32(1 / 3)
    values = [third, *np.nextafter(third, np.float32([0, 1])), *np.nextafter(float(third), [0, 1]), 2**24, 2**24 + 1]
    x, y = np.array(values, np.float64)[:, None], np.arange(7.0)
    RandomForestRegressor(1, bootstrap=False).fit(x, y).save(tmp_path / "m")
    model = load(tmp_path / "m")
    np.testing.assert_array_equal(model.predict(x), y)
    np.testing.assert_array_equal(model.predict(x[:3].astype(np.float32)), y[:3])
    np.testing.assert_array_equal(model.predict(x[5:].astype(np.int32)), y[5:])
    assert model.predict(pa.table({"x0": [decimal.Decimal(2**24 + 1)]})) == [6]


@pytest.mark.parametrize("seed", range(12))
def test_binning_equals_a_binary_search(seed):
    rng = np.random.default_rng(seed)
    values = (rng.standard_cauchy(4000) ** (1 + seed % 4 * 2)).round(seed).astype([np.float32, np.float64][seed % 2])
    values[rng.integers(0, 4000, 60)] = np.tile([np.nan, np.inf, -np.inf], 20)
    edges = bin_edges.compute_quantile_edges(values, max_bins := int(rng.integers(2, 900)))
    assert len(edges) < max_bins
    probes = np.concatenate([values, edges.astype(values.dtype)])
    bin_mapper._bin_numbers(make_readonly(probes), make_readonly(edges), 0, bins := np.zeros(len(probes), np.uint32))
    np.testing.assert_array_equal(bins, np.where(np.isnan(probes), 0, 1 + np.searchsorted(edges, probes.astype(float))))


def test_bin_edges_use_all_files(tmp_path):
    rng = np.random.default_rng(0)
    shards = [pd.DataFrame({"a": a, "y": a}) for a in (np.full(999, 0.5), rng.random(999), 100 + rng.random(999))]
    [feature] = fit_regressor(write_shards(tmp_path, *shards), "y").ensemble_.aggregator.schema.features
    assert (feature.edges < 1).sum() == pytest.approx(127, abs=5)
    assert (feature.edges > 100).sum() == pytest.approx(127, abs=5)


def test_a_flag_set_once_in_a_million_rows_gets_a_bin():
    x = (np.arange(1_000_000) == 654_321)[:, None]
    assert fit_regressor(x, x[:, 0] * 1.0).predict([[True]]) == pytest.approx(0.875, abs=1e-3)


def test_fixed_length_lists_and_structs_are_flattened(tmp_path):
    X = np.random.default_rng(0).normal(size=(N_ROWS, 3))
    X[5] = np.nan
    rows = [None if np.isnan(row[0]) else row for row in X.tolist()]
    point = pa.StructArray.from_arrays([TEXTS, pa.StructArray.from_arrays([CODES], ["z"])], ["name", "at"])
    flat = fit_regressor(pa.table({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "d": TEXTS, "e": CODES}), Y)
    for dtype in (pa.list_(pa.float64(), 3), pa.list_(pa.float64()), pa.large_list(pa.float64())):
        nested = pa.table({"v": pa.array(rows, dtype), "p": point, "y": Y})
        model = fit_regressor(
            nested if dtype.id == pa.list_(pa.int8(), 1).id else write_shards(tmp_path, nested[:9], nested[9:]), "y"
        )
        assert_same_model(model, flat)
        names = [feature.name for feature in model.ensemble_.aggregator.schema.features]
        assert names == ["v[0]", "v[1]", "v[2]", "p.name", "p.at.z"]
        assert model.feature_importances_.shape == (2,)


@pytest.mark.parametrize("values", [[[1], [1, 2]], [["a"], ["b"]], [[[1]], [[2]]]])
def test_unsupported_nesting_error_names_the_column(values, tmp_path):
    path = write_shards(tmp_path, pa.table({"tags": values, "a": [1, 2], "y": [1, 2]}))
    with pytest.raises(InputError, match=r"'tags' of .*part-0.* drop=\['tags'\]"):
        fit_regressor(path, "y")
    assert fit_regressor(path, "y", drop=["tags"]).n_features_in_ == 1


def test_type_conflict_error_names_file_and_column(tmp_path):
    write_shards(tmp_path, pa.table({"a": CODES, "y": Y}), pa.table({"a": TEXTS, "y": Y}))
    with pytest.raises(InputError, match=r"'a' holds \w+ in .*part-\d.*, but \w+ in .*part-\d"):
        fit_regressor(tmp_path, "y")
    with pytest.raises(InputError, match="'a' of the data holds int and str"):
        fit_regressor(pd.DataFrame({"a": [1, "b"]}), [1, 2])


def test_all_null_column_may_have_any_type(tmp_path):
    nulls = [pa.table({"a": pa.nulls(5, dtype), "y": Y[:5]}) for dtype in (pa.null(), pa.int32(), pa.float64())]
    complete = pa.table({"a": TEXTS, "y": Y})
    canonical = pa.concat_tables([*(table.cast(complete.schema) for table in nulls), complete])
    assert_same_model(fit_regressor(write_shards(tmp_path, *nulls, complete), "y"), fit_regressor(canonical, "y"))


def test_int96_timestamps_beyond_nanosecond_range(tmp_path):
    frame = pa.table(
        {"a": pa.array(np.array(["1500-01-01", "2000-01-01", "9999-12-31"], "datetime64[us]")), "y": [1, 2, 3]}
    )
    pq.write_table(frame, tmp_path / "old", use_deprecated_int96_timestamps=True, store_schema=False)
    assert_same_model(fit_regressor(tmp_path / "old", "y"), fit_regressor(frame, "y"))


def test_too_many_columns_are_rejected_before_reading():
    with pytest.raises(InputError, match="the limit is 100,000"):
        fit_regressor(scipy.sparse.csr_array((10**6, MAX_FEATURES + 1)), np.zeros(10**6))
