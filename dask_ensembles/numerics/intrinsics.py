"""Operations that numba cannot express, in LLVM's target-neutral types.

An intrinsic is called at compile time with the numba types of its arguments, and returns its signature and a code
generator. Each docstring describes the call as a kernel sees it.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

type Arguments = Sequence[ir.Value]
type Lowering = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Arguments], ir.Value | None]]

_ENTRIES_PER_VECTOR = 16
_PAIR = ir.VectorType(ir.IntType(64), 2)


def get_data_pointer(
    context: BaseContext, builder: ir.IRBuilder, array_type: types.Type, array: ir.Value, element_type: ir.Type
) -> ir.Value:
    """Emit a pointer to the data of `array`, cast to `element_type`."""
    return builder.bitcast(context.make_array(array_type)(context, builder, array).data, element_type.as_pointer())


@intrinsic
def add_pair_to_bins(
    typing_context: Context, pairs: types.Type, row: types.Type, targets: types.Type, bins: types.Type
) -> Lowering:
    """For each k, do `targets[k][bins[k]] += pairs[row]` as one 128-bit add. All arrays are (n, 2) int64."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments) -> None:
        source = get_data_pointer(context, builder, pairs, args[0], _PAIR)
        value = builder.load(builder.gep(source, [args[1]]), align=8, typ=_PAIR)
        for k in range(len(bins)):
            target = get_data_pointer(context, builder, targets[k], builder.extract_value(args[2], k), _PAIR)
            address = builder.gep(target, [builder.extract_value(args[3], k)])
            builder.store(builder.add(builder.load(address, align=8, typ=_PAIR), value), address, align=8)

    return types.void(pairs, types.uint64, targets, types.UniTuple(types.uint64, len(bins))), codegen


@intrinsic
def add_to_pair(
    typing_context: Context, pairs: types.Type, row: types.Type, first: types.Type, second: types.Type
) -> Lowering:
    """Do `pairs[row] += first, second` as one 128-bit add. `pairs` is (n, 2) float64."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments) -> None:
        vector = ir.VectorType(ir.DoubleType(), 2)
        value = ir.Constant(vector, None)
        for k in range(2):
            value = builder.insert_element(value, args[2 + k], ir.IntType(32)(k))
        address = builder.gep(get_data_pointer(context, builder, pairs, args[0], vector), [args[1]])
        builder.store(builder.fadd(builder.load(address, align=8, typ=vector), value), address, align=8)

    return types.void(pairs, types.uint64, types.float64, types.float64), codegen


@intrinsic
def prefetch_address(typing_context: Context, address: types.Type) -> Lowering:
    """Start loading the memory at the int64 `address` into the cache. An invalid address is harmless."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments) -> None:
        int32, byte_pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        declaration = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], declaration)
        builder.call(function, [builder.inttoptr(args[0], byte_pointer), int32(0), int32(2), int32(1)])

    return types.void(types.int64), codegen


@intrinsic
def count_trailing_zeros(typing_context: Context, word: types.Type) -> Lowering:
    """Return the index of the lowest set bit of the uint64 `word`, or 64 if it is zero."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        return builder.cttz(args[0], ir.Constant(ir.IntType(1), 0))

    return types.uint64(types.uint64), codegen


@intrinsic
def extract_flag_mask(typing_context: Context, flags: types.Type, group: types.Type) -> Lowering:
    """Return the 64 uint8 `flags` from index `64 * group` as a uint64 bit mask, and clear them."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        vector = ir.VectorType(ir.IntType(8), 64)
        zeros = ir.Constant(vector, None)
        address = builder.gep(get_data_pointer(context, builder, flags, args[0], vector), [args[1]])
        is_set = builder.icmp_unsigned("!=", builder.load(address, align=1, typ=vector), zeros)
        builder.store(zeros, address, align=1)
        return builder.bitcast(is_set, ir.IntType(64))

    return types.uint64(flags, types.uint64), codegen


@intrinsic
def view_array_at_address(typing_context: Context, descriptor: types.Type, dtype: types.Type) -> Lowering:
    """Return a non-owning 1-D view of `dtype`. `descriptor` (2,) int64 holds its address and size."""
    array_type = types.Array(dtype.dtype, 1, "C")

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        int64, array = ir.IntType(64), context.make_array(array_type)(context, builder)
        fields = get_data_pointer(context, builder, descriptor, args[0], int64)
        address, size = (builder.load(builder.gep(fields, [int64(k)]), typ=int64) for k in range(2))
        itemsize = int64(dtype.dtype.bitwidth // 8)
        populate_array(array, builder.inttoptr(address, array.data.type), [size], [itemsize], itemsize, None)
        return array._getvalue()

    return array_type(descriptor, dtype), codegen


def _call_llvm_intrinsic(builder: ir.IRBuilder, name: str, return_type: ir.Type, *args: ir.Value) -> ir.Value:
    declaration = ir.FunctionType(return_type, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, declaration, name), args)


def broadcast_scalar(builder: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    """Emit a vector of `count` copies of `value`."""
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, count), None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), count), None))


@intrinsic
def find_sparse_bin(
    typing_context: Context,
    entries: types.Type,
    start: types.Type,
    stop: types.Type,
    feature: types.Type,
    default: types.Type,
) -> Lowering:
    """Return the bin of `feature` in the uint32 `entries[start:stop]`, each `feature << 8 | bin`, or else `default`."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        int32, width = ir.IntType(32), _ENTRIES_PER_VECTOR
        vector, (_, start, stop, feature, default) = ir.VectorType(int32, width), args
        target = broadcast_scalar(builder, builder.shl(feature, int32(8)), width)
        first = get_data_pointer(context, builder, entries, args[0], int32)
        minimum = cgutils.alloca_once_value(builder, ir.Constant(vector, [-1] * width))
        with cgutils.for_range_slice(builder, start, stop, int32(width), int32) as (offset, _):
            remaining = broadcast_scalar(builder, builder.sub(stop, offset), width)
            present = builder.icmp_signed("<", ir.Constant(vector, list(range(width))), remaining)
            source = builder.gep(first, [offset])
            loaded = _call_llvm_intrinsic(
                builder, f"llvm.masked.load.v{width}i32.p0", vector, source, int32(4), present, builder.not_(target)
            )
            builder.store(
                _call_llvm_intrinsic(
                    builder, f"llvm.umin.v{width}i32", vector, builder.load(minimum), builder.xor(loaded, target)
                ),
                minimum,
            )
        bin_index = _call_llvm_intrinsic(builder, f"llvm.vector.reduce.umin.v{width}i32", int32, builder.load(minimum))
        return builder.select(builder.icmp_unsigned("<", bin_index, int32(256)), bin_index, default)

    return types.uint32(entries, types.uint32, types.uint32, types.uint32, types.uint32), codegen
