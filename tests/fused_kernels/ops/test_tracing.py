"""The ops under torch.compile and in CUDA graphs."""

import pytest
import torch

from megatron.fused_kernels import ops
from tests.fused_kernels.ops.providers import serving
from tests.fused_kernels.ops.reference import close


def layer(x, bias, gain, angles, mask, p, documents):
    cos, sin = angles.cos(), angles.sin()
    normed = ops.norm(x, gain, bias, 1e-5, rms=False)
    q, k, v = ops.split_qkv(normed.unflatten(-1, (1, 4, 16)), cos, sin)
    q = ops.rope(q, cos, sin, interleaved=True)
    views = ops.split_qkv(torch.stack((q, q.flip(0), q.flip(1)), 3))
    plain = ops.attention(*views, scale=0.3, dropout=p)
    windowed = ops.attention(q, k, v, scale=0.3, window=3, documents=documents)
    branch = ops.bias_gelu(torch.cat((plain, windowed), -1), bias)
    normed, x = ops.bias_dropout_add_norm(branch, bias, x, p, gain, None, 1e-5, rms=True)
    probs = ops.masked_softmax(ops.swiglu(normed, bias)[None], 2.0, mask)[0]
    return ops.bias_dropout_add(probs.repeat(1, 1, 2), bias, x, p)


def inputs(on, dtype=torch.float32):
    tensors = [on.random(*shape, dtype=dtype) for shape in ((12, 2, 64), (64,), (64,))]
    return tensors, [on.random(12, 8, grad=False), torch.rand(2, 32, device=on.device) < 0.3]


def run(function, tensors, *rest):
    torch.manual_seed(1)
    out = function(*tensors, *rest)
    return [out, *torch.autograd.grad(out.square().sum(), tensors)]


@pytest.mark.parametrize(
    "provider, backend, p",
    [
        ("twin", "aot_eager", 0.0),
        ("cpu", "aot_eager", 0.2),
        pytest.param("gpu", "inductor", 0.0, marks=pytest.mark.gpu),
    ],
)
def test_a_layer_compiles_to_one_graph(provider, backend, p):
    with serving(provider) as on:
        tensors, constants = inputs(on)
        compiled = torch.compile(layer, fullgraph=True, backend=backend)
        for length in (5, 7):  # other documents need no other graph
            first = (torch.arange(12) // length * length).expand(2, 12)
            documents = ops.Documents(first) if provider != "gpu" else None
            on.calls.clear()
            expected = run(layer, tensors, *constants, p, documents)
            eager_calls = sorted(on.calls)
            on.calls.clear()
            with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
                found = run(compiled, tensors, *constants, p, documents)
            assert sorted(on.calls) == eager_calls
            for actual, wanted in zip(found, expected, strict=True):
                close(actual, wanted)


def test_the_ops_that_work_in_place_compile():
    def step(logits, targets, hidden, state, scalars):
        partition, picked = ops.cross_entropy_statistics(logits, targets, 0, 7)
        ops.cross_entropy_gradient_(logits, partition, targets, torch.ones_like(picked), 0, 7)
        ops.accumulate_weight_gradient(state[1].view(8, 4), logits, hidden)
        ops.adam_step(*state, None, scalars, 0.9, 0.95, 1e-8)
        return [partition, logits, *state]

    results = []
    for function in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        with serving("cpu") as on:
            state, scalars = [torch.rand(32) for _ in range(4)], torch.tensor([0.1, 0, 1, 1, 0])
            arguments = torch.randn(5, 8), torch.arange(5), torch.randn(5, 4), state, scalars
            results.append(function(*arguments))
            on.ran("adam_step")
    for eager, compiled in zip(*results, strict=True):
        close(compiled, eager)


@pytest.mark.gpu
def test_a_cuda_graph_draws_new_masks_and_replays_from_a_seed():
    with serving("gpu", margins=False) as on:  # checking them waits for the device
        tensors, constants = inputs(on, torch.bfloat16)

        def step():
            out = layer(*tensors, *constants, 0.2, None)
            return out, torch.autograd.grad(out.square().sum(), tensors)[1]

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            outputs = step()
        replays = []
        for seed in (1, 2, 1):
            torch.manual_seed(seed)
            graph.replay()
            replays.append([out.clone() for out in outputs])
    assert torch.equal(replays[0][0], replays[2][0])
    close(replays[0][1], replays[2][1])
    assert not torch.equal(replays[0][0], replays[1][0])
