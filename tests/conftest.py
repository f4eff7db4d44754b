import gc

import pytest


def pytest_collection_finish():
    """`parallelize` collects garbage, which is slow if it has to walk all of torch's objects each time."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _only_gpu_tests_see_gpus(request, monkeypatch):
    """So that device="auto" means the CPU on every machine."""
    if request.node.get_closest_marker("gpu") is None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
