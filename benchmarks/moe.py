"""Times a training step with 8 experts, top 2, beside two others of the same active parameters:
Keel's dense model, and transformers' Mixtral with each of its expert implementations.

    python benchmarks/moe.py --json moe.json

Each runs in a process of its own, one after another, so keep the machine otherwise idle.
Flags after `--` are added to Keel's.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from step import DEADLINE_SECONDS, machine
from step_workloads import Workload

EXPERTS, PICKS, BALANCING = 8, 2, 1e-2
# `mlp` is the dense model's width: that of the two experts which a token visits.
WORKLOADS = {
    "cuda": Workload(True, 8, 2048, 16, 4, 8192, 32000, 4096, 4, 32, 0.0),
    "cpu": Workload(True, 4, 384, 6, 2, 1536, 8192, 512, 4, 8, 0.0),
    "smoke": Workload(True, 1, 32, 2, 1, 32, 128, 16, 2, 4, 0.0),
}
CONTENDERS = ("keel", "keel dense", "transformers grouped_mm", "transformers eager")
WARM_UP_STEPS = 2


def keel_seconds(work: Workload, device: str, steps: int, flags: list[str], dense: bool) -> float:
    from megatron.training.timing import step_seconds

    experts = f"""--num-experts {EXPERTS} --moe-router-topk {PICKS}
        --moe-ffn-hidden-size {work.mlp // PICKS} --moe-aux-loss-coeff {BALANCING}"""
    argv = [*work.flags(device), "--fused-kernels", "require", *([] if dense else experts.split())]
    return step_seconds([*argv, *flags], steps)


def transformers_seconds(work: Workload, device: str, steps: int, experts: str) -> float:
    """With fused AdamW and clipping. On a GPU all is bf16, which saves it Keel's fp32 copies."""
    import torch
    import transformers

    config = transformers.MixtralConfig(
        vocab_size=work.vocabulary,
        hidden_size=work.hidden,
        intermediate_size=work.mlp // PICKS,
        num_hidden_layers=work.layers,
        num_attention_heads=work.heads,
        num_key_value_heads=work.kv_heads,
        num_local_experts=EXPERTS,
        num_experts_per_tok=PICKS,
        output_router_logits=True,
        router_aux_loss_coef=BALANCING,
        use_cache=False,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config,
            dtype=torch.bfloat16 if device == "cuda" else torch.float32,
            attn_implementation="sdpa",
            experts_implementation=experts,
        ).train()
    optimizer, seconds = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    for _ in range(WARM_UP_STEPS + steps):
        started = time.perf_counter()
        for _ in range(work.micro_batches):
            ids = torch.randint(work.vocabulary, (work.micro_batch, work.sequence), device=device)
            (model(ids, labels=ids).loss / work.micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[WARM_UP_STEPS:])


def measure(contender: str, size: str, device: str, steps: int, flags: list[str]) -> float:
    """What a child process does."""
    name, _, variant = contender.partition(" ")
    if name == "keel":
        return keel_seconds(WORKLOADS[size], device, steps, flags, dense=variant == "dense")
    return transformers_seconds(WORKLOADS[size], device, steps, variant)


def in_child(*arguments: Any) -> float | None:
    """Seconds a step. One contender's failure does not cost the others' results."""
    command = [sys.executable, __file__, "--child", json.dumps(arguments)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    except subprocess.TimeoutExpired:
        print(f"Not done after {DEADLINE_SECONDS} s.", file=sys.stderr)
        return None
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: a GPU if there is one")
    parser.add_argument("--size", choices=WORKLOADS, help="default: the device's")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--steps", type=int, default=3, help="timed updates")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("keel_flags", nargs="*")
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(*json.loads(options.child))))
        return

    host = machine(options.device)
    print(", ".join(f"{key} {value}" for key, value in host.items() if value))
    size, rates = options.size or host["device"], {}
    for contender in options.contenders:
        seconds = in_child(contender, size, host["device"], options.steps, options.keel_flags)
        if seconds is not None:
            rates[contender] = WORKLOADS[size].tokens / seconds
        shown = "failed" if seconds is None else f"{rates[contender]:,.0f} tokens/s"
        print(f"  {contender:26}{shown:>20}", flush=True)

    ratios = {}
    for peer, prefix, mark in (("dense", "keel dense", 0.8), ("transformers", "transformers", 1.5)):
        theirs = [rate for name, rate in rates.items() if name.startswith(prefix)]
        if theirs and "keel" in rates:
            ratios[peer] = rates["keel"] / max(theirs)
            print(f"  Keel's speed over {peer}: {ratios[peer]:.2f} (the mark on an H100: {mark})")
    if options.json:
        report = {"version": 1, "machine": host, "size": size, "keel_flags": options.keel_flags}
        report |= {"tokens_per_second": rates, "speed_over": ratios}
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    if len(rates) < len(options.contenders):
        sys.exit(1)


if __name__ == "__main__":
    main()
