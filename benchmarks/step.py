"""Times Keel's real training step beside a plain PyTorch model, eager and compiled, and the floor.

    python benchmarks/step.py --json step.json

Each contender runs in a process of its own, one after another, so keep the machine otherwise idle.
Flags after `--` are added to Keel's.
"""

import argparse
import dataclasses
import json
import platform
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

from step_workloads import DEFAULTS, WORKLOADS

CONTENDERS = ("keel", "eager", "compiled", "floor")
PEERS = ("eager", "compiled")
DEADLINE_SECONDS = 900


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=DEFAULTS, help="default: a GPU if there is one")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: by device")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--steps", type=int, help="timed updates; default: 3 on a GPU, 7 on a CPU")
    parser.add_argument("--ablate", action="store_true", help="also time Keel without each kernel")
    parser.add_argument("--profile", action="store_true", help="also show where Keel's time goes")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--plot", type=Path, help="draw them here; needs matplotlib")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("keel_flags", nargs="*")
    return parser.parse_args()


def measure(
    contender: str, workload: str, device: str, steps: int, flags: list[str]
) -> dict[str, Any]:
    """What a child process does."""
    import torch

    work = WORKLOADS[workload]
    if contender == "floor":
        import step_floor

        return {"step_seconds": step_floor.step_seconds(work, device)}
    if contender in PEERS:
        import step_baseline

        seconds = step_baseline.step_seconds(work, device, steps, compiled=contender == "compiled")
    else:
        from megatron.training.timing import step_seconds

        argv = [*work.flags(device), "--fused-kernels", "require", *flags]
        if contender == "profile":
            import step_profile

            return step_profile.shares(argv, device)
        seconds = step_seconds(argv, steps)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else resident
    return {"step_seconds": seconds, "peak_bytes": peak}


def in_child(*arguments: Any) -> dict[str, Any]:
    """One contender's failure, such as running out of memory, does not cost the others' results."""
    command = [sys.executable, __file__, "--child", json.dumps(arguments)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    except subprocess.TimeoutExpired:
        return {"error": f"not done after {DEADLINE_SECONDS} s"}
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
        return {
            "error": (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1][:200]
        }
    return json.loads(done.stdout.splitlines()[-1])


def machine(device: str | None) -> dict[str, Any]:
    import torch

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    name = platform.processor() or platform.machine()
    if device == "cuda":
        name = torch.cuda.get_device_name()
    elif (info := Path("/proc/cpuinfo")).exists():
        models = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = models[0].partition(": ")[2] if models else name
    return {
        "device": device,
        "name": name,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
    }


def kernels_of(llama: bool, dropout: float, device: str) -> list[str]:
    """The kernels that a workload uses."""
    names = ["norm", "bias_dropout_add_norm", "cross_entropy", "adam"]
    names += ["swiglu", "rope"] if llama else ["bias_gelu", "bias_dropout_add"]
    if device == "cuda":
        return [*names, "weight_gradient"]
    return [*names, "masked_softmax"] if dropout else names


def compare(name: str, device: str, options: argparse.Namespace) -> dict[str, Any]:
    work, steps = WORKLOADS[name], options.steps or (3 if device == "cuda" else 7)
    runs = {contender: (contender, []) for contender in options.contenders}
    if options.ablate:
        for kernel in kernels_of(work.llama, work.dropout, device):
            runs[f"keel without {kernel}"] = "keel", ["--disable-kernels", kernel]
        runs["keel without kernels"] = "keel", ["--fused-kernels", "off"]

    print(f"\n{name:36}{'s a step':>10}{'tokens/s':>12}{'TFLOP/s':>10}{'peak GiB':>10}")
    results = {}
    for label, (contender, flags) in runs.items():
        result = results[label] = in_child(
            contender, name, device, steps, options.keel_flags + flags
        )
        if "error" in result:
            print(f"  {label:34}failed: {result['error']}", flush=True)
            continue
        rate = result["tokens_per_second"] = work.tokens / result["step_seconds"]
        peak = f"{result['peak_bytes'] / 2**30:10.2f}" if "peak_bytes" in result else ""
        flops = rate * work.flops_per_token / 1e12
        print(
            f"  {label:34}{result['step_seconds']:10.3f}{rate:12,.0f}{flops:10.3f}{peak}",
            flush=True,
        )

    report = {"workload": dataclasses.asdict(work), "results": results, "ratios": ratios(results)}
    for ratio, value in report["ratios"].items():
        print(f"  Keel's {ratio.replace('_', ' ')}: {value:.2f}")
    if options.profile:
        report["profile"] = in_child("profile", name, device, steps, options.keel_flags)
        for part, share in report["profile"].items():
            print(f"  {part:34}{share if part == 'error' else f'{share:10.1%}'}")
    return report


def ratios(results: dict[str, dict[str, Any]]) -> dict[str, float]:
    done = {label: result for label, result in results.items() if "error" not in result}
    keel, found = done.get("keel"), {}
    if keel and (peers := [peer for peer in PEERS if peer in done]):
        peer = min(peers, key=lambda peer: done[peer]["step_seconds"])
        found[f"speed_over_{peer}"] = done[peer]["step_seconds"] / keel["step_seconds"]
        found[f"memory_over_{peer}"] = keel["peak_bytes"] / done[peer]["peak_bytes"]
    if keel and "floor" in done:
        found["speed_over_floor"] = done["floor"]["step_seconds"] / keel["step_seconds"]
    return found


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = report["workloads"]
    figure = Figure(figsize=(7, 0.4 + 1.7 * len(workloads)), layout="constrained")
    for (axes,), name in zip(
        figure.subplots(len(workloads), squeeze=False), workloads, strict=True
    ):
        rates = {
            label: result["tokens_per_second"]
            for label, result in workloads[name]["results"].items()
            if label in CONTENDERS and "error" not in result
        }
        colours = ["tab:blue" if label == "keel" else "darkgrey" for label in rates]
        axes.bar_label(
            axes.barh(list(rates), list(rates.values()), color=colours), fmt="{:,.0f}", padding=3
        )
        axes.set(title=f"{name}, tokens per second on {report['machine']['name']}", xmargin=0.15)
        axes.invert_yaxis()
    figure.savefig(path)


def main() -> None:
    options = parse()
    if options.child:
        print(json.dumps(measure(*json.loads(options.child))))
        return
    report = {"version": 1, "machine": machine(options.device), "keel_flags": options.keel_flags}
    print(", ".join(f"{key} {value}" for key, value in report["machine"].items() if value))
    device, workloads = report["machine"]["device"], report.setdefault("workloads", {})
    for name in options.workloads or DEFAULTS[device]:
        workloads[name] = compare(name, device, options)
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")
    if options.plot:
        plot(report, options.plot)
    if any("error" in result for one in workloads.values() for result in one["results"].values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
