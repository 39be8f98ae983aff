"""Device selection, with simulated GPUs."""

import pytest
import torch

from sfumato import SfumatoError, device
from sfumato.device import Runtime


@pytest.fixture
def simulate_gpus(monkeypatch):
    """Takes, for each GPU, the error of its first kernel or None."""
    create_ones = torch.ones

    def simulate(*errors):
        def ones(size, device):
            if error := errors[torch.device(device).index or 0]:
                raise RuntimeError(f"{error}\nsecond line")
            return create_ones(size)

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    device._is_usable.cache_clear()
    yield simulate
    device._is_usable.cache_clear()


def test_gpu_that_cannot_start_is_skipped_and_reported_once(simulate_gpus, caplog):
    simulate_gpus("The NVIDIA driver is too old")
    assert [Runtime.from_device().device.type for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.messages == ["Not using the device cuda, which torch cannot start: The NVIDIA driver is too old"]
    with pytest.raises(SfumatoError, match=r"cannot use the device 'cuda'.*too old$"):
        Runtime.from_device("cuda")


def test_first_usable_gpu_is_selected(simulate_gpus):
    simulate_gpus("no kernel image is available", None)
    assert Runtime.from_device() == Runtime(torch.device("cuda:1"), torch.bfloat16)


def test_under_torchrun_each_rank_probes_its_own_gpu(simulate_gpus, monkeypatch):
    simulate_gpus("busy", None)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert Runtime.from_device().device == torch.device("cuda")


@pytest.mark.parametrize(("name", "message"), [("toaster", "unknown"), ("cuda:x", "unknown"), ("cuda:1", "no device")])
def test_invalid_device_is_refused(simulate_gpus, name, message):
    simulate_gpus(None)
    with pytest.raises(SfumatoError, match=message):
        Runtime.from_device(name)
