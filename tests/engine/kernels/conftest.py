import pytest

from tests.engine.kernels.backends import running_on

INSTRUCTION_SETS = ["avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable"]


@pytest.fixture(scope="class", params=[*INSTRUCTION_SETS, "torch"])
def every_backend(request):
    with running_on(request.param):
        yield


@pytest.fixture(scope="class", params=INSTRUCTION_SETS)
def every_native_backend(request):
    with running_on(request.param):
        yield
