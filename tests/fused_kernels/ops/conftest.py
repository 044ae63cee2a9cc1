import pytest

from tests.fused_kernels.ops.providers import serving

NATIVE = ["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=["twin", *NATIVE])
def on(request):
    with serving(request.param) as provider:
        yield provider


@pytest.fixture(params=NATIVE)
def on_kernel(request):
    with serving(request.param) as provider:
        yield provider
