"""The compilation policy of all kernels."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import cast

import numba
import numpy as np
from filelock import FileLock
from numba.core import event

from dask_ensembles.numerics.kernel_cache import KernelCache
from dask_ensembles.progress import report_compilation


class _CompilationListener(event.Listener):
    """A listener that reports the compilation of this package's kernels to the progress display."""

    def on_start(self, compile_event: event.Event) -> None:
        module = compile_event.data["dispatcher"].py_func.__module__ or ""  # generated code has none
        if module.startswith("dask_ensembles."):
            report_compilation()

    def on_end(self, compile_event: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationListener())


@contextmanager
def _freeze_gc() -> Iterator[None]:
    """Exclude existing objects from garbage collection: compiling triggers many collections that would visit them."""
    should_freeze = not gc.get_freeze_count()
    if should_freeze:
        gc.freeze()
    try:
        yield
    finally:
        if should_freeze:
            gc.unfreeze()


def compile_kernel[R](function: Callable[..., R]) -> Callable[..., R]:
    """Compile a function that Python calls. It releases the GIL, is cached on disk and has no bounds checks."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    dispatcher._cache = cache = KernelCache(function)
    compile_unlocked = dispatcher.compile

    def compile_locked(signature: object) -> object:
        with ExitStack() as stack, _freeze_gc():
            # The lock only makes a machine compile once rather than once per worker; NFS may have no locks.
            with suppress(OSError):
                stack.enter_context(FileLock(f"{cache.cache_path}.lock"))  # a new object, as no lock survives a fork
            return compile_unlocked(signature)

    dispatcher.compile = compile_locked
    return cast("Callable[..., R]", dispatcher)


def compile_subroutine[R](function: Callable[..., R]) -> Callable[..., R]:
    """Compile a function that only kernels call. It cannot allocate, and so does not count references to arrays."""
    jit = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
    return cast("Callable[..., R]", jit(function))


def make_readonly(array: np.ndarray) -> np.ndarray:
    """Return a read-only, C-contiguous view of `array` (of a copy, if `array` is not contiguous).

    numba compiles a separate signature for read-only arrays, so an input that may be read-only is always made so.
    """
    if not (flags := array.flags).writeable and flags.c_contiguous:
        return array
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view
