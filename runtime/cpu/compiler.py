"""Compiles with numba into a disk cache that is keyed on every kernel source and on the target.

numba's own cache notices changes only in a function's own file, and kernels here are made from many.
"""

import shutil
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import cpu_target

from probes.cache import cache_folder
from runtime.fingerprint import kernel_fingerprint

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # kernels neither raise nor allocate
_lock = threading.Lock()

inline = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
routine = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


@cache
def target() -> tuple[str, str, frozenset[str]]:
    """The triple, processor and features that numba compiles for."""
    triple, processor, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, processor, frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


@cache
def callback(function: Callable[..., Any], arguments: int, variant: str = "") -> Any:
    """A C function from `arguments` int64 to one. Closures of one function differ in `variant`."""
    signature = numba.int64(*[numba.int64] * arguments)
    return _compile(numba.cfunc(signature, cache=True, **_OPTIONS), function, variant)


@cache
def entry_point(function: Callable[..., Any], arguments: int) -> Callable[..., int]:
    """A function of `arguments` integers that Python can call, and that releases the GIL."""
    signature = numba.int64(*[numba.int64] * arguments)
    return _compile(numba.njit(signature, cache=True, nogil=True, **_OPTIONS), function, "")


def _compile(decorator: Callable[[Any], Any], function: Any, variant: str) -> Any:
    # A folder for each function: launches that compile at once then never share an index.
    name = "-".join(filter(None, (function.__module__, function.__name__, variant)))
    folder = cache_folder() / "kernels" / kernel_fingerprint() / target()[1] / name
    function.__qualname__ = f"{function.__name__}_{variant}_{kernel_fingerprint()}"
    with _lock:
        try:
            return _compile_into(folder, decorator, function)
        except Exception:  # a damaged cache file fails in any way that unpickling can
            shutil.rmtree(folder, ignore_errors=True)
            return _compile_into(folder, decorator, function)


def _compile_into(folder: Path, decorator: Callable[[Any], Any], function: Any) -> Any:
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        return decorator(function)
    finally:
        numba.config.CACHE_DIR = users_folder
