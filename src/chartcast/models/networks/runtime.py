"""Device selection, and temporary overrides of PyTorch's process-wide settings."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch

from chartcast.core.errors import SetupError


class _SharedOverride[Value]:
    """Overrides a process-wide setting while at least one thread needs it.

    Members train in overlapping threads. If each saved and restored the setting, a later thread would save the override
    as the original value. So only the first thread to enter saves the value, and the last to exit restores it.
    """

    def __init__(
        self,
        get_value: Callable[[], Value],
        set_value: Callable[[Value], None],
        value: Value,
        *,
        has_thread_local_copy: bool = False,
    ) -> None:
        self._get_value, self._set_value, self._value = get_value, set_value, value
        self._has_thread_local_copy = has_thread_local_copy
        self._lock, self._user_count = threading.Lock(), 0

    @contextmanager
    def apply_override(self) -> Iterator[None]:
        with self._lock:
            # Every thread reads the value: that initializes its copy, which would otherwise be overwritten later.
            current_value = self._get_value()
            if not self._user_count:
                self._original_value = current_value
            self._set_value(self._value)
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if self._has_thread_local_copy or not self._user_count:
                    self._set_value(self._original_value)


# set_num_threads sets both the calling thread's count and the process-wide default that each new thread copies.
_single_thread = _SharedOverride(torch.get_num_threads, torch.set_num_threads, 1, has_thread_local_copy=True)
_deterministic_cudnn = _SharedOverride(
    partial(getattr, torch.backends.cudnn, "deterministic"),
    partial(setattr, torch.backends.cudnn, "deterministic"),
    True,
)


def use_single_thread() -> AbstractContextManager[None]:
    """Return a context, not to be nested, in which the calling thread uses no intra-op parallelism.

    Members run in parallel instead: splitting such small layers across threads is many times slower on a busy machine.
    """
    return _single_thread.apply_override()


def use_deterministic_kernels(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which cuDNN uses only deterministic algorithms. It does nothing if `device` is the CPU."""
    return _deterministic_cudnn.apply_override() if device.type == "cuda" else nullcontext()


def select_device(name: str) -> torch.device:
    """Select the device to train on.

    Args:
        name: "cpu", "cuda", or "auto" for a GPU if there is one.

    Returns:
        The device.

    Raises:
        SetupError: If `name` is "cuda" and there is no GPU.
    """
    if name == "cuda" and not torch.cuda.is_available():
        message = "model.device is 'cuda', but PyTorch finds no GPU. Set it to 'auto' or 'cpu'."
        raise SetupError(message, key="model.device")
    return torch.device("cpu" if name == "cpu" or not torch.cuda.is_available() else "cuda")


def should_use_bfloat16(device: torch.device) -> bool:
    """Return whether `device` is a CPU with bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
