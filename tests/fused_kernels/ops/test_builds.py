"""The sources build for every target, and the kernels pass their own start-up checks."""

import ctypes
import os
import platform
import re
import subprocess
import sys

import pytest
import torch

from megatron.fused_kernels import ops, registry
from tests.fused_kernels.ops import providers
from tests.fused_kernels.ops.providers import KERNELS, build, serving
from tests.shared_data import ROOT

BUILT = [name for name, kernel in KERNELS.items() if kernel.sources]


@pytest.mark.parametrize("name", BUILT)
def test_nvcc_compiles_for_sm_80_90_and_100(name):
    # No source asks which architecture it is built for, so one PTX serves all three.
    command = ["nvcc", "-std=c++17", "-O3", "-Werror=all-warnings"]
    ptx = build([*command, "-arch=compute_80", "-ptx"], KERNELS[name].sources["cuda"], ".ptx")
    known = subprocess.run(["nvcc", "--list-gpu-code"], capture_output=True, text=True, timeout=60)
    for architecture in ("sm_80", "sm_90", "sm_100"):
        if architecture not in known.stdout.split():
            pytest.skip(f"this nvcc is too old for {architecture}")
        cubin = build([*command, f"-arch={architecture}", "-cubin"], ptx, ".cubin")
        assert cubin.read_bytes().startswith(b"\x7fELF")

    # The aligned forms must move activations 16 bytes at a time.
    entries = re.split(r"\.entry ", ptx.read_text())[1:]
    whole = [entry for entry in entries if re.match(r"\S*(bfloat16Lb1|adam)", entry)]
    assert whole
    for entry in whole:
        assert re.search(r"ld\.global(\.nc)?\.v4\.[ufb]32", entry)
        assert "statistics" in entry.split()[0] or re.search(r"st\.global(\.wb)?\.v4", entry)
        assert ".local" not in entry


@pytest.mark.parametrize("name", KERNELS)
def test_start_up_check(on_kernel, name):
    KERNELS[name].check(on_kernel.device)
    assert on_kernel.calls or name == "weight_gradient"


@pytest.mark.parametrize("name", BUILT)
def test_start_up_check_catches_a_kernel_that_is_a_little_wrong(name, monkeypatch):
    call = providers.Guarded.call

    def wrong(self, symbol, *arguments):
        tensors = [x for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point()]
        before = [x.clone() for x in tensors]
        call(self, symbol, *arguments)
        for tensor, old in zip(tensors, before, strict=True):
            if not torch.equal(tensor, old):
                tensor.data.mul_(1.001)

    monkeypatch.setattr(providers.Guarded, "call", wrong)
    with serving("cpu") as on, pytest.raises(AssertionError, match="is off by"):
        KERNELS[name].check(on.device)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
def test_cpu_kernels_with_the_narrowest_vectors(monkeypatch):
    """As a prebuilt wheel or an ARM host has them."""
    command = [*providers.COMPILERS["cpu"], "-march=x86-64", "-O1"]
    monkeypatch.setitem(providers.COMPILERS, "cpu", command)
    with serving("cpu") as on:
        for name in BUILT:
            KERNELS[name].check(on.device)
    assert "adam_step" in on.calls


def _threaded_results():
    with serving("cpu") as on:
        x, bias = on.random(300, 256), on.random(256)
        normed, total = ops.bias_dropout_add_norm(x, bias, x, 0.1, bias, bias, 1e-5, rms=False)
        probs = ops.masked_softmax(ops.bias_gelu(normed, bias)[None, None], 1.0, dropout=0.1)
        grads = [on.random(*out.shape, grad=False) for out in (probs, total)]
        return [probs, *torch.autograd.grad([probs, total], [x, bias], grads)]


def _on_three_threads():
    """Runs in a fresh process: one that has started OpenMP's threads can no longer fork."""
    alone = _threaded_results()
    torch.set_num_threads(3)
    torch.ones(1 << 20).sum()
    threads = set(os.listdir("/proc/self/task"))
    assert all(map(torch.equal, alone, _threaded_results()))
    assert set(os.listdir("/proc/self/task")) == threads
    assert hasattr(ctypes.CDLL(None), "GOMP_parallel")  # or the kernels ran on one thread


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_cpu_kernels_use_torchs_threads_and_their_number_changes_nothing():
    _threaded_results()  # builds, or skips
    script = f"import {__name__} as test; test._on_three_threads()"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
    subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, check=True, timeout=300
    )


def test_a_kernel_unloaded_before_backward_says_so():
    with serving("cpu") as on:
        out = ops.bias_gelu(on.random(2, 8), None)
        with registry.twins_only(), pytest.raises(RuntimeError, match="bias_gelu was unloaded"):
            out.sum().backward()
