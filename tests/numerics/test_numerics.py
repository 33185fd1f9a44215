"""Tests of the kernel primitives, the kernel cache and the loss gradients."""

import ast
import os
import subprocess
import sys
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path

import numba
import numpy as np
import pytest
from scipy import special, stats

from dask_ensembles import build
from dask_ensembles.losses.classification import LogLoss
from dask_ensembles.losses.regression import SquaredError
from dask_ensembles.numerics.buffers import BufferPool, grow_buffer
from dask_ensembles.numerics.exact_sum import sum_exactly
from dask_ensembles.numerics.keyed_random import draw_fractions, make_key
from dask_ensembles.numerics.simd import partition_rows
from dask_ensembles.numerics.sorting import sort_extremes


@pytest.mark.parametrize("seed", range(5))
def test_exact_sum_is_exact(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=300) * 10.0 ** rng.integers(-320, 300, 300)
    assert sum_exactly(values) == sum(map(Fraction, values))


def test_keyed_draws_are_uniform_and_independent():
    first, second = (draw_fractions(make_key(0, "test", position), np.arange(50_000)) for position in (0, 1))
    assert stats.kstest(first, "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:]]) - np.eye(3)).max() < 0.02


@pytest.mark.parametrize("n_classes", [2, 5])
def test_log_loss_derivatives(n_classes):
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 6, (1 if n_classes == 2 else n_classes, 999))
    targets = rng.integers(0, n_classes, 999, np.int16)
    derivatives, loss = np.empty((*scores.shape, 2), np.float32), LogLoss(n_classes)
    loss.compute_gradients(scores, targets, derivatives)
    probabilities = special.expit(scores) if n_classes == 2 else special.softmax(scores, axis=0)
    damping = 1 if n_classes == 2 else n_classes / (n_classes - 1)
    np.testing.assert_allclose(derivatives[..., 1], damping * probabilities * (1 - probabilities), atol=1e-6)
    for output, delta in enumerate(1e-5 * np.eye(len(scores))[:, :, None]):
        slope = (
            loss.compute_row_losses(scores + delta, targets) - loss.compute_row_losses(scores - delta, targets)
        ) / 2e-5
        np.testing.assert_allclose(derivatives[output, :, 0], slope, atol=1e-6)


@pytest.mark.parametrize(("loss", "n_outputs"), [(SquaredError(), 1), (LogLoss(2), 1), (LogLoss(3), 3)])
def test_gradients_do_not_depend_on_vector_position(loss, n_outputs):
    rng = np.random.default_rng(0)
    scores, targets = rng.normal(0, 4, (n_outputs, 200)), rng.integers(0, 2, 200, np.int16)
    batched, row_by_row = np.empty((n_outputs, 200, 2), np.float32), np.empty((200, n_outputs, 1, 2), np.float32)
    loss.compute_gradients(scores, targets, batched)
    for row in range(200):
        loss.compute_gradients(scores[:, [row]].copy(), targets[[row]], row_by_row[row])
    np.testing.assert_array_equal(batched, row_by_row[:, :, 0].transpose(1, 0, 2))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kernels_load_after_fork():
    program = """
import os, numpy
from dask_ensembles.numerics.exact_sum import sum_exactly
print(sum_exactly(numpy.ones(3))) if os.fork() == 0 else os.wait()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "3\n"


def test_kernel_cache_key_covers_every_import():
    for path in Path(build.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("dask_ensembles."):
                is_package = find_spec(node.module).submodule_search_locations
                specs = [find_spec(f"{node.module}.{alias.name}") for alias in node.names if is_package]
                expected = {Path(spec.origin) for spec in [find_spec(node.module), *specs] if spec}
                assert expected <= build.find_imported_modules(path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fcntl")
@pytest.mark.parametrize("fault", ["no_locks", "unwritable_directory"])
def test_kernels_compile_despite_cache_fault(tmp_path, fault):
    program = """
import errno, fcntl, numpy, sys
def refuse_lock(*arguments):
    raise OSError(errno.ENOLCK, "No locks available")
if sys.argv[1] == "no_locks":
    fcntl.flock = refuse_lock
from dask_ensembles.numerics.exact_sum import sum_exactly
print(sum_exactly(numpy.ones(3)))
"""
    if fault == "unwritable_directory":
        (tmp_path / "cache").touch()
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, "-c", program, fault], env=environment, text=True) == "3\n"
    assert any(tmp_path.rglob("*.nbc")) == (fault == "no_locks")


def test_compile_listener_accepts_function_without_module():
    exec("def double(x): return 2 * x", names := {})
    assert numba.njit(names["double"])(2) == 4


def test_partition_rows_is_stable():
    rng = np.random.default_rng(0)
    compiled = numba.njit(lambda *arrays: partition_rows(arrays[0], arrays[1], arrays[2]))
    for size in [*range(40), 2**16]:
        rows, is_left = rng.permutation(size).astype(np.uint16), rng.random(size) < rng.random()
        expected = np.concatenate([rows[is_left], rows[~is_left]])
        assert compiled(rows, is_left.view(np.uint8), np.empty_like(rows)) == is_left.sum()
        np.testing.assert_array_equal(rows, expected)


def test_sort_extremes_sorts_both_ends():
    rng, compiled = np.random.default_rng(0), numba.njit(lambda items, keys, size: sort_extremes(items, keys, size, 5))
    for size in range(1, 40):
        original = rng.integers(0, 30, size).astype(float)
        compiled(items := np.arange(size), keys := original.copy(), size)
        assert sorted(items) == list(range(size))
        np.testing.assert_array_equal(keys, original[items])
        np.testing.assert_array_equal([keys[:5], keys[-5:]], [np.sort(keys)[:5], np.sort(keys)[-5:]])


@pytest.mark.parametrize(("min_length", "growth_factor", "expected_length"), [(3, 2, 3), (4, 2, 8), (4, 1, 4)])
def test_grow_buffer_keeps_contents(min_length, growth_factor, expected_length):
    buffer = np.arange(6, dtype=np.int32).reshape(3, 2)
    grown = grow_buffer(buffer, min_length, growth_factor)
    assert (grown is buffer) == (min_length <= 3)
    np.testing.assert_array_equal(grown, np.pad(buffer, [(0, expected_length - 3), (0, 0)]), strict=True)


def test_buffer_pool_reuses_only_unreferenced_buffers():
    pool = BufferPool()
    view = np.frombuffer(pool.acquire_buffer(2**20)[64:], np.int64)[5:]
    address = view.ctypes.data - 104
    assert not np.shares_memory(view, other := np.frombuffer(pool.acquire_buffer(2**20), np.int64))
    del view
    assert np.frombuffer(pool.acquire_buffer(2**20), np.int64).ctypes.data == address != other.ctypes.data
