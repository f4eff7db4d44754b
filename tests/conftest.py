import pytest


@pytest.fixture(autouse=True)
def _only_gpu_tests_see_gpus(request, monkeypatch):
    """So that device="auto" means the CPU on every machine."""
    if request.node.get_closest_marker("gpu") is None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
