"""Tests of device selection and of the overrides of PyTorch's process-wide settings."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from chartcast.core.errors import SetupError
from chartcast.models.networks.runtime import select_device, use_deterministic_kernels, use_single_thread

THREAD_COUNT = 3


@pytest.fixture
def set_thread_count():
    original_count = torch.get_num_threads()
    torch.set_num_threads(THREAD_COUNT)
    yield
    torch.set_num_threads(original_count)


@pytest.mark.usefixtures("set_thread_count")
def test_thread_count_is_restored_when_first_thread_to_enter_exits_first():
    def run_in(thread, function, *args):
        return thread.submit(function, *args).result()

    first_context, second_context = ExitStack(), ExitStack()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second, ThreadPoolExecutor(1) as later:
        run_in(first, first_context.enter_context, use_single_thread())
        run_in(second, second_context.enter_context, use_single_thread())
        assert run_in(first, torch.get_num_threads) == 1
        run_in(first, first_context.close)
        assert run_in(second, torch.get_num_threads) == 1
        run_in(second, second_context.close)
        assert [run_in(thread, torch.get_num_threads) for thread in (first, second, later)] == [THREAD_COUNT] * 3


@pytest.mark.parametrize("original_value", [False, True])
def test_cudnn_flag_is_restored_when_last_overlapping_context_exits(monkeypatch, original_value):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", original_value)
    with ExitStack() as first_context:
        first_context.enter_context(use_deterministic_kernels(torch.device("cuda")))
        with use_deterministic_kernels(torch.device("cuda")):
            first_context.close()
            assert torch.backends.cudnn.deterministic
    assert torch.backends.cudnn.deterministic == original_value


def test_cudnn_flag_is_restored_after_error():
    with pytest.raises(ZeroDivisionError), use_deterministic_kernels(torch.device("cuda")):
        raise ZeroDivisionError
    assert not torch.backends.cudnn.deterministic


def test_select_device_rejects_cuda_without_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert select_device("auto").type == "cpu"
    with pytest.raises(SetupError) as error:
        select_device("cuda")
    assert error.value.diagnostic.key == "model.device"
