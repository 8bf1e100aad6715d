"""torch's CUDA code, the compiler and graph capture really run here, but kernels do nothing: no value is checked."""

import gc
import os

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_device():
    if "mock-h100" not in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("needs the mock GPU: tests/mock_gpu/run .venv/bin/python -m pytest tests/mock_gpu")
    yield
    torch.use_deterministic_algorithms(False)
    gc.collect()
    torch.cuda.empty_cache()


def pytest_collection_modifyitems(items):
    """It takes as long as all the others, which then run beside it."""
    items.sort(key=lambda item: "trained_through_a_graph" not in item.name)
