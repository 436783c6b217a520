import os
from importlib.util import find_spec

import pytest
import torch

from tests import components

# Triton exists only for Linux. In CI its absence fails the imports.
collect_ignore_glob = [] if find_spec("triton") or os.environ.get("CI") else ["test_*.py"]


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """The device to put tensors on. `make test-gpu` runs the same tests on a real one."""
    from tests.engine.cuda.simulation import simulate_gpu

    torch.manual_seed(0)
    if request.param == "simulated":
        simulate_gpu(monkeypatch.setattr)
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
        return torch.device("cpu")
    if not torch.cuda.is_available():
        components.missing("This test needs a GPU.")
    return torch.device("cuda", 0)
