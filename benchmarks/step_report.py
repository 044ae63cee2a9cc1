"""Results as JSON, as Markdown tables and as a plot."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from step_contenders import CONTENDERS, KEEL, Result
from step_workloads import WORKLOADS


def save(report: dict[str, Any], path: Path | None) -> None:
    """In one move, so that a run which is cut leaves the last whole file."""
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.draft")
        draft.write_text(json.dumps(report, indent=2) + "\n")
        draft.replace(path)


def reason(result: Result) -> str | None:
    """Why there is no figure, if there is none."""
    kind = next((key for key in ("skipped", "error") if key in result), None)
    return kind and f"{kind}: {result[kind]}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", "/") for cell in line] for line in lines)
    return "\n" + "\n".join(f"| {' | '.join(line)} |" for line in cells)


def tables(workload: str, results: dict[str, Result]) -> str:
    """The contenders, what each flag costs, and where the time goes."""
    own = results.get("keel", {}).get("step_seconds")
    contenders, flags, parts = [], [], []
    for label, result in results.items():
        if why := reason(result):
            contenders.append([f"`{label}`", why, "", "", ""])
        elif label == "profile":
            parts = [[part, f"{share:.1%}"] for part, share in result["shares"].items()]
        else:
            rate, seconds = result["tokens_per_second"], result["step_seconds"]
            peak = "" if label == "floor" else f"{result['peak_bytes'] / 2**30:.2f}"
            if label in CONTENDERS:
                flops = f"{rate * WORKLOADS[workload].flops_per_token / 1e12:.3g}"
                ratio = f"{seconds / own:.2f}" if own else ""
                contenders.append([f"`{label}`", f"{rate:,.0f}", flops, peak, ratio])
            else:
                cost = f"{seconds / own - 1:+.1%}" if own else ""
                flags.append([f"`{label.removeprefix('keel ')}`", f"{rate:,.0f}", cost, peak])
    headed = {
        (workload, "tokens/s", "TFLOP/s", "peak GiB", "time over Keel's"): contenders,
        (f"{workload} with", "tokens/s", "time a step", "peak GiB"): flags,
        (f"part of a {workload} step", "share"): parts,
    }
    return "\n".join(table(header, rows) for header, rows in headed.items() if rows)


def plot(workloads: dict[str, dict[str, Result]], hardware: str, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {}
    for name, results in workloads.items():
        timed = [label for label in CONTENDERS if "step_seconds" in results.get(label, {})]
        if timed:
            panels[name] = {label: results[label]["tokens_per_second"] for label in timed}
    if not panels:
        return
    heights = [0.7 + 0.28 * len(rates) for rates in panels.values()]
    figure = Figure(figsize=(7, 0.3 + sum(heights)), layout="constrained")
    figure.suptitle(f"Tokens per second on {hardware}", fontsize="medium")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (name, rates) in zip(grid, panels.items(), strict=True):
        colours = ["tab:blue" if x in KEEL else "0.85" if x == "floor" else "0.55" for x in rates]
        bars = axes.barh(list(rates), list(rates.values()), color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=name, xmargin=0.15)
        axes.invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
