"""Most tests here run twice: on the emulator (`-m cuda_source`), and on a real card (`-m gpu`)."""

import os
from functools import cache

import pytest
from support.cuda import in_form

from shardwright.runtime.cuda import device
from shardwright.runtime.cuda.device import device_for
from shardwright.runtime.cuda.library import NoGpu


@pytest.fixture(scope="session")
def new_emulator():
    pytest.importorskip("cupy", reason='the CUDA checks need `pip install ".[test-cuda]"`, on Linux')
    from support.emulator import Emulator

    return Emulator


@pytest.fixture(scope="session")
def _shared_emulator(new_emulator):
    return new_emulator()


@pytest.fixture
def emulator(_shared_emulator, monkeypatch, _only_gpu_tests_see_gpus):
    return _shared_emulator.install(monkeypatch)


@pytest.fixture
def fresh(new_emulator, monkeypatch, _only_gpu_tests_see_gpus):
    """An emulated GPU about which no verdict and no choice has been kept."""
    emulator = new_emulator([os.urandom(8)]).install(monkeypatch)
    emulator.runtime.name += b" " + emulator.runtime.uuids[0].hex().encode()
    return emulator


@pytest.fixture
def start_again(fresh, new_emulator, monkeypatch):
    """Gives that GPU as a new process would find it."""

    def start():
        emulator = new_emulator(fresh.runtime.uuids).install(monkeypatch)
        emulator.runtime.name = fresh.runtime.name
        monkeypatch.setattr(device, "_open", cache(device._open.__wrapped__))
        return emulator

    return start


@pytest.fixture
def gpu():
    try:
        return device_for(0)
    except NoGpu as fault:
        pytest.skip(f"no usable GPU: {fault.reason}")


@pytest.fixture(
    params=[pytest.param("emulator", marks=pytest.mark.cuda_source), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def cuda(request):
    """The device that `device="cuda"` now takes."""
    request.getfixturevalue(request.param)
    return device_for(0)


@pytest.fixture(params=["constant", "general"])
def form(request, monkeypatch):
    """Steps get their kernels in this form, whatever their shapes."""
    in_form(monkeypatch, request.param)
    return request.param
