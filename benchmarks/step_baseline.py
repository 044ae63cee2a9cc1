"""A plain PyTorch decoder and training loop, with nothing of Keel's."""

import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from step_floor import fastest_attention
from step_workloads import Workload
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

WARM_UP_STEPS = 2


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(x.dtype)


def make_norm(work: Workload) -> nn.Module:
    return (nn.RMSNorm if work.llama else nn.LayerNorm)(work.hidden, eps=1e-5)


class Block(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.work, self.norm1, self.norm2 = work, make_norm(work), make_norm(work)
        self.qkv, self.mix, self.up, self.down = (
            nn.Linear(columns, rows, bias=not work.llama) for rows, columns in work.matrices
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        work = self.work
        heads = self.qkv(self.norm1(x)).unflatten(-1, (-1, work.head_width))
        q, k, v = heads.split([work.heads, work.kv_heads, work.kv_heads], 2)
        if work.llama:
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        mixed = F.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in (q, k, v)),
            dropout_p=work.dropout,
            is_causal=True,
            enable_gqa=work.heads != work.kv_heads,
        )
        x = x + F.dropout(self.mix(mixed.transpose(1, 2).flatten(2)), work.dropout)
        wide = self.up(self.norm2(x))
        if work.llama:
            gate, up = wide.chunk(2, -1)
            wide = F.silu(gate) * up
        else:
            wide = F.gelu(wide, approximate="tanh")
        return x + F.dropout(self.down(wide), work.dropout)


class Model(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.work = work
        self.words = nn.Embedding(work.vocabulary, work.hidden)
        self.blocks = nn.ModuleList(Block(work) for _ in range(work.layers))
        self.norm = make_norm(work)
        self.output = nn.Linear(work.hidden, work.vocabulary, bias=False)
        if not work.llama:
            self.positions = nn.Parameter(torch.empty(work.sequence, work.hidden))
            self.output.weight = self.words.weight
        speeds = 10000 ** -(torch.arange(0, work.head_width, 2) / work.head_width)
        angles = torch.outer(torch.arange(work.sequence), speeds)[:, None]
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x = self.words(tokens)
        x = F.dropout(x if self.work.llama else x + self.positions, self.work.dropout)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return F.cross_entropy(self.output(self.norm(x)).flatten(0, 1), labels.flatten())


def step_seconds(work: Workload, device: str, steps: int, *, compiled: bool) -> float:
    with torch.device(device):
        model = Model(work)
    return plain_loop(model, torch.compile(model) if compiled else model, work, device, steps)


def plain_loop(
    model: nn.Module,
    loss_of: Callable[[Tensor, Tensor], Tensor],
    work: Workload,
    device: str,
    steps: int,
) -> float:
    """Times training with fp32 weights, autocast on a GPU, clipping and fused AdamW."""
    backend = fastest_attention(work, device, work.dropout)[0]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    batches = random_batches(work, device)

    def step() -> None:
        for batch in batches:
            with (
                sdpa_kernel(backend),
                torch.autocast(device, torch.bfloat16, enabled=device == "cuda"),
            ):
                loss = loss_of(*batch) / work.micro_batches
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return median_seconds(step, model, work, device, steps)


def random_batches(work: Workload, device: str) -> list[tuple[Tensor, Tensor]]:
    """One step's tokens and labels, each [b, s]. No peer pays for loading, which flatters it."""
    shape = (work.micro_batch, work.sequence)
    return [
        (
            torch.randint(work.vocabulary, shape).to(device),
            torch.randint(work.vocabulary, shape).to(device),
        )
        for _ in range(work.micro_batches)
    ]


def median_seconds(
    step: Callable[[], object], model: nn.Module, work: Workload, device: str, steps: int
) -> float:
    """A time counts only if the model has the workload's size, and `step` really trains it."""
    if (count := sum(p.numel() for p in model.parameters())) != work.parameters:
        raise RuntimeError(f"The peer has {count:,} parameters instead of {work.parameters:,}.")
    watched = min((p for p in model.parameters() if p.dim() == 2), key=Tensor.numel)
    before, seconds = watched.detach().clone(), []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        step()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if not 0 < float((watched.detach() - before).abs().sum()) < math.inf:
        raise RuntimeError("The peer's weights did not change, or are no longer finite.")
    return statistics.median(seconds[WARM_UP_STEPS:])
