"""The emulator notices the mistakes that it is there to notice."""

import ctypes

import pytest

from tests.fused_kernels.ops.providers import COMPILERS, build

SOURCE = """
#include <cuda_runtime.h>

// Two warps swap their numbers. Barrier 1 is right, 0 is missing, and 2 is met by one warp alone.
__global__ void swap(int* out, int barrier) {
  __shared__ int numbers[64];
  numbers[threadIdx.x] = 100 * barrier + threadIdx.x;
  if (barrier == 1 || (barrier == 2 && threadIdx.x < 32)) __syncthreads();
  out[threadIdx.x] = numbers[threadIdx.x ^ 32] - 100 * barrier;
}

extern "C" int run(int* out, int barrier, int blocks) {
  const cudaLaunchConfig_t config = {dim3(1, blocks), dim3(64), nullptr};
  return cudaLaunchKernelEx(&config, swap, out, barrier);
}
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "swap.cu").write_text(SOURCE)
    library = ctypes.CDLL(str(build(COMPILERS["emulated"], tmp_path / "swap.cu")))

    def run(barrier, blocks=1):
        out = (ctypes.c_int * 64)()
        return library.run(out, barrier, blocks), list(out) == [i ^ 32 for i in range(64)]

    return run


def test_barriers_and_grids(run):
    assert run(barrier=1) == (0, True)
    assert run(barrier=0) == (0, False)
    assert run(barrier=2)[0] == 719
    assert run(barrier=1, blocks=65536)[0] == 9
    assert run(barrier=1) == (0, True)
