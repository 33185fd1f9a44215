"""Vocabularies of categorical features: counting in bounded memory, and lookup independent of the storage type."""

import graphlib
import hashlib
import itertools
import sys
import uuid
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_ensembles.errors import DataWarning, InputError, format_abridged
from dask_ensembles.io.arrow_types import (
    TEXT,
    canonicalize_categories,
    decode_array,
    encode_categories,
    get_logical_type,
    get_value_type,
)
from dask_ensembles.limits import MAX_CATEGORIES

MAX_UNHASHED_BYTES = 256
MIN_ROWS_FOR_WARNING = 2  # a single unseen value is normal in one-row scoring
_UUID_BYTES, _UUID_TEXT_BYTES = 16, 36
_UUID_PATTERN = "^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$"
_PREFIX_BYTES = 64
_HASH_SEPARATOR = b"...\0blake2b:"
# A category's text is longer than this if a short decimal was rounded to the type: 0.1 is 0.0999755859375 in float16.
_ROUNDED_TEXT_BYTES: dict[np.dtype, int] = {np.dtype(np.float16): 8, np.dtype(np.float32): 11}
# A column is treated as an id, and keeps only its repeated categories, if it has more categories than:
MOSTLY_UNIQUE_THRESHOLD = 255  # this, and most rows have a unique category
ALL_UNIQUE_THRESHOLD = 20  # this, and every row has a unique category
MAX_VOCABULARY_BYTES = 2**23


def hash_long_categories(categories: pa.Array) -> pa.Array:
    """Replace each category of more than `MAX_UNHASHED_BYTES` with its prefix and a 128-bit hash."""
    is_long = pc.greater(pc.binary_length(categories), MAX_UNHASHED_BYTES).fill_null(False)
    if not is_long.true_count:
        return categories
    hashed = [_hash_category(categories[index].as_py()) for index in pc.indices_nonzero(is_long).to_pylist()]
    return pc.replace_with_mask(categories, is_long, pa.array(hashed, categories.type))


def _hash_category(category: bytes) -> bytes:
    prefix = category[:_PREFIX_BYTES].decode(errors="ignore").encode()
    return prefix + _HASH_SEPARATOR + hashlib.blake2b(category, digest_size=16).hexdigest().encode()


def has_hashed_categories(vocabulary: pa.Array) -> bool:
    """Return whether `hash_long_categories` has replaced any category of `vocabulary`."""
    return bool(pc.match_substring(vocabulary, _HASH_SEPARATOR).true_count)


def parse_numbers(categories: pa.Array) -> np.ndarray:
    """Return numeric categories as float64, with NaN for null."""
    return np.asarray(categories.cast(pa.large_string()).cast(pa.float64()))


def round_numbers(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round to the precision of `dtype`. A finite number beyond its range becomes NaN, which equals nothing."""
    with np.errstate(over="ignore"):
        rounded = numbers.astype(dtype).astype(np.float64)
    return np.where(np.isinf(rounded) & np.isfinite(numbers), np.nan, rounded)


def find_category_indices(array: pa.Array, vocabulary: pa.Array, feature_name: str) -> np.ndarray:
    """Return each row's 1-based index in `vocabulary` as uint32, or 0 if the value is missing or unseen."""
    codes, categories = encode_categories(array)
    indices = pc.index_in(categories, vocabulary, skip_nulls=True)
    has_unseen = indices.null_count > categories.null_count
    dtype = get_value_type(array.type)
    if has_unseen and get_logical_type(dtype) == TEXT:
        if (alternatives := _get_alternative_forms(categories, dtype, vocabulary)) is not None:
            indices = pc.coalesce(indices, pc.index_in(alternatives, vocabulary, skip_nulls=True))
    elif pa.types.is_floating(dtype) or (has_unseen and pa.types.is_decimal(dtype)):
        indices = _match_rounded_numbers(categories, indices, dtype, vocabulary, feature_name)
    return (np.asarray(indices.fill_null(-1)) + 1).astype(np.uint32).take(codes)


def _get_alternative_forms(categories: pa.Array, dtype: pa.DataType, vocabulary: pa.Array) -> pa.Array | None:
    """Return the other form in which `vocabulary` may hold `categories`: hashed, or a UUID's bytes or text."""
    max_bytes, known_bytes = pc.max(pc.binary_length(categories)).as_py(), len(vocabulary[0].as_py())
    if max_bytes > MAX_UNHASHED_BYTES and has_hashed_categories(vocabulary):
        return hash_long_categories(categories)
    if dtype == pa.binary(_UUID_BYTES) and known_bytes == _UUID_TEXT_BYTES:
        return pa.array([raw and str(uuid.UUID(bytes=raw)) for raw in categories.to_pylist()], categories.type)
    if max_bytes >= _UUID_TEXT_BYTES and known_bytes == _UUID_BYTES:
        texts = pc.if_else(pc.match_substring_regex(categories, _UUID_PATTERN), categories, None).to_pylist()
        return pa.array([text and uuid.UUID(text.decode()).bytes for text in texts], categories.type)
    return None


def _match_rounded_numbers(
    categories: pa.Array, indices: pa.Array, dtype: pa.DataType, vocabulary: pa.Array, feature_name: str
) -> pa.Array:
    """Complete `indices` by comparing at the lower of the precisions of `dtype` and of the training data."""
    precision = np.dtype(dtype.to_pandas_dtype() if pa.types.is_floating(dtype) else np.float64)
    numbers = parse_numbers(categories)
    is_unseen = indices.is_null().to_numpy(zero_copy_only=False) & ~np.isnan(numbers)
    is_inexact = is_unseen | (np.abs(numbers) >= 2.0 ** (np.finfo(precision).nmant + 1))  # as are large integer ids
    if not is_inexact.any():
        return indices
    known_numbers = parse_numbers(vocabulary)
    if pa.types.is_decimal(dtype) and not canonicalize_categories(pa.array(known_numbers)).equals(vocabulary):
        return indices  # both sides have exact integers that float64 cannot represent
    precision = min(precision, infer_precision(vocabulary, known_numbers))
    keys, key_indices, counts = np.unique(round_numbers(known_numbers, precision), True, return_counts=True)
    rounded = round_numbers(numbers, precision)
    positions = keys.searchsorted(rounded).clip(max=len(keys) - 1)
    is_match = is_inexact & (keys[positions] == rounded)
    if (is_ambiguous := is_match & (counts[positions] > 1)).any():
        raise InputError(
            f"column {feature_name!r} has type {precision}, in which several categories of the training data equal "
            f"{numbers[is_ambiguous][0]}. Pass the column in the type that it had in training"
        )
    return pc.if_else(is_match, pa.array(key_indices[positions], indices.type), indices)


def infer_precision(vocabulary: pa.Array, numbers: np.ndarray) -> np.dtype:
    """Return the float type that `vocabulary` was rounded to. A model does not store its columns' types."""
    text_bytes = pc.binary_length(vocabulary).to_numpy()[numbers != np.floor(numbers)].max(initial=0)
    for dtype, max_bytes in _ROUNDED_TEXT_BYTES.items():
        if text_bytes > max_bytes and (round_numbers(numbers, dtype) == numbers).all():
            return dtype
    return np.dtype(np.float64)


class UnseenCategoryMonitor:
    """Track the categorical features for which no value has matched the vocabulary."""

    def __init__(self) -> None:
        self._matched: set[str] = set()
        self._unseen_row_counts = Counter[str]()

    def add_column(self, feature_name: str, array: pa.Array, indices: np.ndarray) -> None:
        """Record `indices`, the result of `find_category_indices` for `array`."""
        if feature_name in self._matched:
            return
        if indices.any():
            self._matched.add(feature_name)
        else:
            self._unseen_row_counts[feature_name] += array.is_null(nan_is_null=True).false_count

    def emit_warning(self) -> None:
        """Warn of the features that have had only unseen values. The text is constant, so Python displays it once."""
        counts = dict(self._unseen_row_counts)
        names = sorted(name for name in counts.keys() - self._matched if counts[name] >= MIN_ROWS_FOR_WARNING)
        if not names:
            return
        self._matched.update(names)
        # In a task, `distributed.warn` also forwards the warning to the client.
        warn = getattr(sys.modules.get("distributed"), "warn", warnings.warn)
        noun = "columns" if len(names) > 1 else "column"
        warn(
            f"No value of the categorical {noun} {format_abridged(names)} matches a category of the "
            "training data, so all are treated as missing. Check the spelling, case and type of the values.",
            DataWarning,
            stacklevel=2,
        )


class CategoryCounts:
    """Mergeable category counts of one column: of all rows, or beyond `MAX_CATEGORIES` of the sampled rows only.

    Long categories are hashed once there are too many categories or more than `MAX_VOCABULARY_BYTES` of them. Both
    conditions are monotonic in the set of rows, so the vocabulary does not depend on the partitioning.
    """

    def __init__(self) -> None:
        self.overflowed = False
        self.orders: set[tuple[bytes, ...] | None] = set()  # of ordered dictionaries; None for any other batch
        self._tables: list[pa.Table] = []
        self._merged_rows = self._unmerged_bytes = 0
        self._is_hashed = False
        self._value_types: set[pa.DataType] = set()

    def add_batch(self, array: pa.Array, sampled_rows: np.ndarray) -> None:
        """Count a batch of the column. `sampled_rows` are the indices of its rows that are in the sample."""
        is_dictionary, order = pa.types.is_dictionary(array.type), None
        if is_dictionary and array.type.ordered and len(array.dictionary) <= MAX_CATEGORIES:
            order = tuple(canonicalize_categories(array.dictionary).drop_null().to_pylist())
        self.orders.add(order)
        self._value_types.add(get_value_type(array.type))
        if self.overflowed:
            array = array if is_dictionary else decode_array(array)
            array, sampled_rows = array.take(sampled_rows), np.arange(len(sampled_rows))
        codes, categories = encode_categories(array)
        rows, sampled = (np.bincount(subset, minlength=len(categories)) for subset in (codes, codes[sampled_rows]))
        table = pa.table({"category": categories, "rows": rows, "sampled": sampled})
        self._append_tables([table.filter(pc.and_(categories.is_valid(), rows > 0))])

    def merge_sketch(self, other: CategoryCounts) -> None:
        self.overflowed |= other.overflowed
        self._is_hashed |= other._is_hashed
        self._value_types |= other._value_types
        self.orders |= other.orders
        self._append_tables(other._tables)

    def _append_tables(self, tables: list[pa.Table]) -> None:
        self._tables += tables
        self._unmerged_bytes += sum(table.nbytes for table in tables)
        has_many_rows = sum(map(len, self._tables)) > 2 * max(self._merged_rows, MAX_CATEGORIES)
        if len(self._tables) > 256 or has_many_rows or self._unmerged_bytes > MAX_VOCABULARY_BYTES:
            self.compact_buffers()

    def compact_buffers(self) -> None:
        """Sum the pending count tables into one, and apply the limits on count and bytes."""
        table = pa.concat_tables(self._tables)
        categories = table["category"].combine_chunks()
        encoded = pc.dictionary_encode(hash_long_categories(categories) if self._is_hashed else categories)
        codes, categories = encoded.indices.to_numpy(), encoded.dictionary
        sums = {
            name: np.bincount(codes, table[name].to_numpy(), len(categories)).astype(np.int64)
            for name in ("rows", "sampled")
        }
        self.overflowed |= len(categories) > MAX_CATEGORIES
        if not self._is_hashed and (self.overflowed or categories.nbytes > MAX_VOCABULARY_BYTES):
            categories, self._is_hashed = hash_long_categories(categories), True
        table = pa.table({"category": categories, **sums})
        self._tables = [table.filter(sums["sampled"] > 0) if self.overflowed else table]
        self._merged_rows, self._unmerged_bytes = len(self._tables[0]), 0

    def _merge_rounded_categories(self) -> None:
        """Count a float32 or float16 value as the more precise category that another file has for it."""
        for dtype in pa.float32(), pa.float16():
            if not self._value_types > {dtype}:
                continue
            [table] = self._tables
            numbers = parse_numbers(categories := table["category"].combine_chunks())
            rounded = round_numbers(numbers, np.dtype(dtype.to_pandas_dtype()))
            precise_indices = np.flatnonzero(rounded != numbers)
            matches = pc.index_in(pa.array(numbers), pa.array(rounded[precise_indices]))
            replacements = categories.take(precise_indices).take(matches)
            self._tables = [table.set_column(0, "category", pc.coalesce(replacements, categories))]
            self.compact_buffers()

    def build_vocabulary(self, logical_type: str) -> tuple[pa.Array, bool, int | None]:
        """Return the categories, whether they are ordered, and the number seen (None beyond `MAX_CATEGORIES`)."""
        self.compact_buffers()
        self._merge_rounded_categories()
        [table] = self._tables
        n_seen = None if self.overflowed else len(table)
        if (order := self._merge_orders()) is not None:
            return pa.array(order, pa.large_binary()), True, len(order)
        rows = table["rows"].to_numpy()
        is_mostly_ids = len(rows) > MOSTLY_UNIQUE_THRESHOLD and 2 * (rows == 1).sum() > rows.sum()
        if n_seen is None or is_mostly_ids or (n_seen > ALL_UNIQUE_THRESHOLD and rows.max() == 1):
            count_column = "sampled" if self.overflowed else "rows"
            table = table.filter(table[count_column].to_numpy() > 1)
            table = table.sort_by([(count_column, "descending"), ("category", "ascending")])[:MAX_CATEGORIES]
        categories = table["category"].combine_chunks()
        values = categories if logical_type == TEXT else pa.array(parse_numbers(categories))
        table = pa.table({"value": values, "category": categories})
        indices = pc.sort_indices(table, [("value", "ascending"), ("category", "ascending")])
        return categories.take(indices), False, n_seen

    def _merge_orders(self) -> list[bytes] | None:
        """Return an order consistent with every batch's ordered dictionary, or None if there is none."""
        orders = sorted(order for order in self.orders if order is not None)
        if len(orders) < len(self.orders):
            return None
        sorter = graphlib.TopologicalSorter[bytes]({category: [] for order in orders for category in order})
        for predecessor, successor in itertools.chain.from_iterable(map(itertools.pairwise, orders)):
            sorter.add(successor, predecessor)
        try:
            merged = list(sorter.static_order())
        except graphlib.CycleError:
            return None
        return merged if len(merged) <= MAX_CATEGORIES else None
