"""Just-in-time compilation of numeric loops (kernels) with Numba, cached on disk."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from enum import EnumType
from functools import cache, wraps
from pathlib import Path
from types import CodeType
from typing import Any, cast

import numba
import numpy as np
from numba.extending import is_jitted, overload

from chartcast.core.diagnostics import Diagnostic, log_diagnostics
from chartcast.core.reason_codes import Code

# No fastmath, under which isnan is always false. Releasing the GIL lets threads process shards in parallel.
_JIT_OPTIONS: Any = {"nogil": True, "error_model": "numpy"}


def compile_kernel[F: Callable[..., object]](function: F) -> F:
    """Decorate a function so that it is compiled, or loaded from Numba's cache, on its first call.

    If the cache is unusable, as on a read-only or full disk, the function is compiled in memory with a warning.

    Args:
        function: A function that Numba supports in nopython mode. Its named tuple parameters must be annotated, so
            that a change in their fields invalidates the cache.

    Returns:
        A function with the same signature, callable from Python and from other kernels.
    """
    dispatcher: Callable[..., object] | None = None

    @wraps(function)
    def run_kernel(*args: object, **kwargs: object) -> object:
        nonlocal dispatcher
        # Deferred to the first call, since the fingerprint covers callees that the module defines further down.
        dispatcher = dispatcher or _create_cached_dispatcher(function)
        try:
            return dispatcher(*args, **kwargs)
        except OSError:  # Numba's cache failed before the kernel started: kernels do no I/O
            dispatcher = _create_uncached_dispatcher(function)
            return dispatcher(*args, **kwargs)

    # A calling kernel compiles `function` into its own code, so the wrapper adds nothing to inner loops.
    overload(run_kernel, jit_options=_JIT_OPTIONS, strict=False)(lambda *args, **kwargs: function)
    return cast(F, run_kernel)


def compile_inline[F: Callable[..., object]](function: F) -> F:
    """Return `function` compiled for inlining into a kernel's innermost loop, where call overhead is measurable."""
    return cast(F, numba.njit(inline="always", error_model="numpy")(function))


def _create_cached_dispatcher(function: Callable[..., object]) -> Callable[..., object]:
    # Numba invalidates its cache only when the function's own file changes, so after an upgrade it would run stale
    # code from other files. It names cache files by __qualname__, so the fingerprint selects different files.
    function.__qualname__ = f"{function.__name__}_{_compute_fingerprint(function)}"
    try:
        return numba.njit(cache=True, **_JIT_OPTIONS)(function)
    except RuntimeError:  # no writable directory: NUMBA_CACHE_DIR, the install or the user's cache
        return _create_uncached_dispatcher(function)


def _create_uncached_dispatcher(function: Callable[..., object]) -> Callable[..., object]:
    _warn_uncached_once()
    return numba.njit(**_JIT_OPTIONS)(function)


@cache
def _compute_fingerprint(function: Any) -> str:
    """Hash all that is compiled into `function`: its file, and the kernels, constants and types that it uses."""
    digest = hashlib.sha256(Path(function.__code__.co_filename).read_bytes())
    for dependency in _iterate_dependencies(function):
        digest.update(f"{_describe_dependency(dependency)}\n".encode())
    return digest.hexdigest()[:16]


def _iterate_dependencies(function: Any) -> Iterator[object]:
    """Yield the annotated types of `function`, and the globals and module attributes that its code names."""
    yield from inspect.get_annotations(function).values()
    names = list(_iterate_names(function.__code__))
    for value in map(function.__globals__.get, names):
        yield from map(vars(value).get, names) if inspect.ismodule(value) else [value]


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _describe_dependency(value: Any) -> object:
    """Return what determines the code compiled for `value`, in a form whose text is the same in every process."""
    if is_jitted(value) or (inspect.isfunction(value) and hasattr(value, "__wrapped__")):
        return _compute_fingerprint(inspect.unwrap(value))
    if isinstance(value, EnumType):
        return dict[str, object](value.__members__)
    if isinstance(value, type) and hasattr(value, "_fields"):
        return value, value._fields
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    return repr(value) if isinstance(value, int | float | str | tuple | np.generic) else None


@cache
def _warn_uncached_once() -> None:
    message = (
        "Compiled kernels cannot be cached, so every run compiles them. Set NUMBA_CACHE_DIR to a directory with free "
        "space that only you can write to."
    )
    log_diagnostics([Diagnostic(Code.NO_COMPILE_CACHE, message)])
