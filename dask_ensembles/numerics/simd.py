"""Vectorized loops over the rows of a node, in LLVM's target-neutral types.

The forest loops treat 32 bytes of each row as one vector. `packed_bins` is (n_rows, n_words) uint32, and the 32 bytes
from byte `start` of any row must be readable. `records` (n,) has a uint32 row, a float32 weight and a float64 target.
Their other arrays have one element per byte of a row; a call uses the 32 from `start`.

`partition_rows` stably partitions row indices, eight at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from dask_ensembles.numerics.intrinsics import Arguments, Lowering, broadcast_scalar, get_data_pointer
from dask_ensembles.numerics.jit import compile_subroutine

VECTOR_BYTES = 32
_BYTES, _DOUBLES = ir.VectorType(ir.IntType(8), VECTOR_BYTES), ir.VectorType(ir.DoubleType(), VECTOR_BYTES)
_RECORD = ir.LiteralStructType([ir.IntType(32), ir.FloatType(), ir.DoubleType()])
PARTITION_VECTOR_ROWS = 8
_ROW_VECTOR = ir.VectorType(ir.IntType(8), 2 * PARTITION_VECTOR_ROWS)
_FLAGS = ir.VectorType(ir.IntType(8), PARTITION_VECTOR_ROWS)


def _get_vector_pointer(
    builder: ir.IRBuilder, array: cgutils.Structure, start: ir.Value, vector: ir.VectorType
) -> ir.Value:
    """Emit a pointer to the `vector` that begins at element `start` of `array`."""
    elements = builder.bitcast(array.data, vector.element.as_pointer())
    return builder.bitcast(builder.gep(elements, [start]), vector.as_pointer())


def _unpack_arrays(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments
) -> list[cgutils.Structure]:
    """Return the array structures of all arguments after the first, which is `start`."""
    pairs = zip(signature.args[1:], args[1:], strict=True)
    return [context.make_array(array_type)(context, builder, value) for array_type, value in pairs]


@contextmanager
def _loop_over_records(
    builder: ir.IRBuilder, start: ir.Value, packed_bins: cgutils.Structure, records: cgutils.Structure
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Emit a loop over `records`. Yield the row's 32 bytes and its record to the loop body."""
    stride, first = builder.extract_value(packed_bins.strides, 0), builder.bitcast(records.data, _RECORD.as_pointer())
    with cgutils.for_range(builder, records.nitems) as loop:
        record = builder.load(builder.gep(first, [loop.index]), typ=_RECORD)
        offset = builder.add(builder.mul(builder.zext(builder.extract_value(record, 0), stride.type), stride), start)
        yield builder.load(_get_vector_pointer(builder, packed_bins, offset, _BYTES), align=1, typ=_BYTES), record


@intrinsic
def compute_byte_ranges(
    typing_context: Context,
    start: types.Type,
    packed_bins: types.Type,
    records: types.Type,
    minima: types.Type,
    maxima: types.Type,
) -> Lowering:
    """Write the minimum and maximum of each byte over `records` to the uint8 `minima` and `maxima`."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments) -> None:
        packed_bins, records, *outputs = _unpack_arrays(context, builder, signature, args)
        extrema = [
            cgutils.alloca_once_value(builder, ir.Constant(_BYTES, [initial] * VECTOR_BYTES)) for initial in (255, 0)
        ]
        with _loop_over_records(builder, args[0], packed_bins, records) as (row, _):
            for extremum, comparison in zip(extrema, "<>", strict=True):
                current = builder.load(extremum)
                builder.store(builder.select(builder.icmp_unsigned(comparison, row, current), row, current), extremum)
        for extremum, output in zip(extrema, outputs, strict=True):
            builder.store(builder.load(extremum), _get_vector_pointer(builder, output, args[0], _BYTES), align=1)

    return types.void(types.int64, packed_bins, records, minima, maxima), codegen


@intrinsic
def sum_left_of_thresholds(
    typing_context: Context,
    start: types.Type,
    packed_bins: types.Type,
    records: types.Type,
    thresholds: types.Type,
    weights: types.Type,
    sums: types.Type,
) -> Lowering:
    """Sum, for each byte and in row order, the `records` whose byte is at most its uint8 threshold.

    The float64 `weights` and `sums` receive the total weight and the total weighted target.
    """

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments) -> None:
        packed_bins, records, thresholds, *outputs = _unpack_arrays(context, builder, signature, args)
        threshold_vector = builder.load(_get_vector_pointer(builder, thresholds, args[0], _BYTES), align=1, typ=_BYTES)
        accumulators = [cgutils.alloca_once_value(builder, ir.Constant(_DOUBLES, None)) for _ in outputs]
        with _loop_over_records(builder, args[0], packed_bins, records) as (row, record):
            is_left = builder.icmp_unsigned("<=", row, threshold_vector)
            weight = builder.fpext(builder.extract_value(record, 1), ir.DoubleType())
            terms = weight, builder.fmul(weight, builder.extract_value(record, 2))
            for accumulator, term in zip(accumulators, terms, strict=True):
                current = builder.load(accumulator)
                updated = builder.fadd(current, broadcast_scalar(builder, term, VECTOR_BYTES))
                builder.store(builder.select(is_left, updated, current), accumulator)
        for accumulator, output in zip(accumulators, outputs, strict=True):
            builder.store(builder.load(accumulator), _get_vector_pointer(builder, output, args[0], _DOUBLES), align=8)

    return types.void(types.int64, packed_bins, records, thresholds, weights, sums), codegen


def _build_shuffle_table() -> bytes:
    """Return, for each bit mask of a vector's rows, the byte permutation that moves the masked rows to the front."""
    orders = np.argsort(
        ~np.arange(2**PARTITION_VECTOR_ROWS)[:, None] >> np.arange(PARTITION_VECTOR_ROWS) & 1, kind="stable"
    )
    return (2 * orders[:, :, None] + [0, 1]).astype(np.uint8).tobytes()


@intrinsic
def _partition_vector(
    typing_context: Context,
    rows: types.Type,
    start: types.Type,
    is_left: types.Type,
    n_left: types.Type,
    temporary: types.Type,
) -> Lowering:
    """Partition the 8 rows from `start`: left rows to `rows[n_left:]`, the others to `temporary[start - n_left:]`.

    A full vector is written to both. Return the number of left rows.
    """

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        def get_pointer(array: int, index: ir.Value, vector: ir.VectorType) -> ir.Value:
            element = ir.IntType(signature.args[array].dtype.bitwidth)
            first = get_data_pointer(context, builder, signature.args[array], args[array], element)
            return builder.bitcast(builder.gep(first, [index]), vector.as_pointer())

        (_, start, _, n_left, _), int64 = args, ir.IntType(64)
        row_vector = builder.load(get_pointer(0, start, _ROW_VECTOR), align=2, typ=_ROW_VECTOR)
        flags = builder.load(get_pointer(2, start, _FLAGS), align=1, typ=_FLAGS)
        left_mask = builder.bitcast(
            builder.icmp_unsigned("!=", flags, ir.Constant(_FLAGS, None)), ir.IntType(PARTITION_VECTOR_ROWS)
        )
        table = builder.bitcast(
            context.insert_const_bytes(builder.module, _build_shuffle_table(), "shuffles"), _ROW_VECTOR.as_pointer()
        )
        for mask, target in (
            (left_mask, get_pointer(0, n_left, _ROW_VECTOR)),
            (builder.not_(left_mask), get_pointer(4, builder.sub(start, n_left), _ROW_VECTOR)),
        ):
            permutation = builder.load(builder.gep(table, [builder.zext(mask, int64)]), align=1, typ=_ROW_VECTOR)
            shuffled = row_vector
            for i in map(int64, range(2 * PARTITION_VECTOR_ROWS)):  # LLVM folds this into one shuffle
                byte = builder.extract_element(row_vector, builder.extract_element(permutation, i))
                shuffled = builder.insert_element(shuffled, byte, i)
            builder.store(shuffled, target, align=2)
        return builder.zext(builder.ctpop(left_mask), int64)

    return types.int64(rows, types.int64, is_left, types.int64, temporary), codegen


@compile_subroutine
def partition_rows(rows: np.ndarray, is_left: np.ndarray, temporary: np.ndarray) -> int:
    """Stably move the `rows` (n,) uint16 that `is_left` (n,) uint8 flags to the front, and return their count.

    `temporary` is a uint16 workspace of at least n elements.
    """
    n_left, n_vectorized = np.int64(0), rows.size - rows.size % PARTITION_VECTOR_ROWS
    for j in range(0, n_vectorized, PARTITION_VECTOR_ROWS):
        n_left += _partition_vector(rows, j, is_left, n_left, temporary)
    for j in range(n_vectorized, rows.size):
        rows[uint64(n_left)] = temporary[uint64(j - n_left)] = rows[uint64(j)]
        n_left += is_left[uint64(j)]
    right = rows[n_left:]
    for j in range(uint64(right.size)):
        right[j] = temporary[j]
    return n_left  # type: ignore[return-value]
