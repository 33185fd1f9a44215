"""Sums of floats without rounding, which therefore do not depend on order or grouping."""

from fractions import Fraction

import numpy as np

from dask_ensembles.numerics.jit import compile_kernel

_LOW_BITS = 26


@compile_kernel
def _add_mantissas_by_exponent(bits: np.ndarray, sums: np.ndarray) -> None:
    """Add the mantissas of float64 `bits` (n,) int64 to `sums` (2048, 2) int64: by exponent, high and low half."""
    for word in bits:
        exponent = (word >> 52) & 2047
        mantissa = (word & (2**52 - 1)) | (2**52 if exponent else 0)
        mantissa = -mantissa if word < 0 else mantissa
        sums[max(exponent, 1), 0] += mantissa >> _LOW_BITS
        sums[max(exponent, 1), 1] += mantissa & (2**_LOW_BITS - 1)


def sum_exactly(values: np.ndarray) -> Fraction:
    """Return the exact sum of the finite 1-D `values`."""
    sums = np.zeros((2048, 2), np.int64)
    _add_mantissas_by_exponent(np.require(values, np.float64, ["C", "W"]).view(np.int64), sums)
    exponents = np.flatnonzero(sums[:, 0] | sums[:, 1])
    terms = zip(exponents.tolist(), sums[exponents].tolist(), strict=True)
    return Fraction(sum(((high << _LOW_BITS) + low) << exponent for exponent, (high, low) in terms), 2**1075)
