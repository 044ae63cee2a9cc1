"""Checking providers against their twins in a child process, which a bad kernel may kill.

The child imports torch once and forks a worker for the checks. A failure ends the worker, since
it may have damaged memory or the CUDA context, and a fresh one takes the remaining checks.
"""

import dataclasses
import faulthandler
import importlib
import json
import os
import resource
import runpy
import signal
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megatron.fused_kernels import child, registry
from megatron.fused_kernels.failure import Unavailable
from megatron.fused_kernels.host import Device
from megatron.fused_kernels.offer import Offer
from megatron.runtime.progress import Phase, phase

# A check gets the build timeout, within these bounds. The first one also imports parts of torch.
CHECK_SECONDS = (30.0, 120.0)
_START_SECONDS = 300.0  # importing torch from a busy network file system
_FIX = "If the kernel is yours, correct it. Otherwise try another compiler, and report the log."
_CHILD = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from megatron.fused_kernels import selfcheck; selfcheck.supervise(sys.argv[2])"
)
is_child = False


def defining_module(name: str) -> tuple[str, str | None]:
    """The name and file of the module that defines a kernel's check."""
    function = registry.registered()[name].check
    module = getattr(function, "func", function).__module__
    return module, getattr(sys.modules.get(module), "__file__", None)


def check(
    offers: Sequence[Offer], device: Device, scratch: Path, timeout: float
) -> dict[str, Unavailable]:
    """The failures among `offers`, by kernel."""
    folder = Path(tempfile.mkdtemp(prefix="check-", dir=scratch))
    seconds = min(max(timeout, CHECK_SECONDS[0]), CHECK_SECONDS[1])
    plan = {
        "device": "cpu" if device.type == "cpu" else f"{device.type}:{device.index}",
        "seconds": seconds,
        "checks": [(dataclasses.asdict(offer), defining_module(offer.name)) for offer in offers],
    }
    (folder / "plan.json").write_text(json.dumps(plan))
    with phase("checking kernels against their twins") as progress:
        _run_child(folder, device, _START_SECONDS + seconds * len(offers), progress)
    failures = {}
    for offer in offers:
        log = folder / f"{offer.name}.log"
        try:
            verdict = json.loads((folder / f"{offer.name}.verdict").read_text())
        except (OSError, ValueError):
            verdict, log = ["its self-check could not be run", "Read the log."], folder / "child"
        if verdict:
            output = log.read_text(errors="replace") if log.exists() else ""
            failures[offer.name] = Unavailable(verdict[0], verdict[1], output)
    return failures


def _run_child(folder: Path, device: Device, seconds: float, progress: Phase) -> None:
    launcher = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "MASTER_", "TORCHELASTIC_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(launcher)}
    if device.visible is not None:
        environment["CUDA_VISIBLE_DEVICES"] = device.visible
    command = [sys.executable, "-c", _CHILD, json.dumps(list(map(str, sys.path))), str(folder)]
    with child.started(command, folder / "child", environment) as process:
        child.finished(process, seconds, progress)


def supervise(place: str) -> None:
    """The child's whole life: it leaves a verdict for each check, [] or [cause, fix]."""
    global is_child
    is_child = True
    folder = Path(place)
    plan = json.loads((folder / "plan.json").read_text())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    verdicts = [folder / f"{offer['name']}.verdict" for offer, _ in plan["checks"]]
    first = 0
    while first < len(verdicts):
        if (worker := os.fork()) == 0:
            try:
                _work(plan, first, folder)
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        while first < len(verdicts) and verdicts[first].exists() and _passed(verdicts[first]):
            first += 1
        if first < len(verdicts) and not verdicts[first].exists():
            if status == -signal.SIGALRM:
                cause = f"its self-check hung, and was ended after {plan['seconds']:g} s"
            else:
                how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                cause = f"it crashed in its self-check ({how})"
            verdicts[first].write_text(json.dumps([cause, _FIX]))
        first += 1
    os._exit(0)  # tearing down torch takes longer than the checks


def _passed(verdict: Path) -> bool:
    return verdict.read_text() == "[]"


def _work(plan: dict[str, Any], first: int, folder: Path) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # kills even inside native code
    for fields, module in plan["checks"][first:]:
        offer = Offer(**fields)
        with (folder / f"{offer.name}.log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        faulthandler.enable(2)
        verdict = []
        try:
            _check_one(offer, module, torch.device(plan["device"]), plan["seconds"])
        except Unavailable as failure:
            verdict = [failure.cause, failure.fix]
            os.write(2, failure.output.encode())
        except BaseException as error:
            gist = " ".join(str(error).split())[:200]
            if isinstance(error, AssertionError):
                verdict = [f"it disagrees with its twin in its self-check ({gist})", _FIX]
            else:
                verdict = [f"its self-check raised {type(error).__name__} ({gist})", _FIX]
            os.write(2, traceback.format_exc().encode())
        signal.setitimer(signal.ITIMER_REAL, 0)
        (folder / f"{offer.name}.verdict").write_text(json.dumps(verdict))
        if verdict:
            return


def _check_one(offer: Offer, module: list[str], device: torch.device, seconds: float) -> None:
    kernel = _import_kernel(offer.name, *module)
    if device.type == "cuda":
        _make_context(device)  # which is not the kernel's time
    torch.manual_seed(0)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    provider = _Watched(offer.open())
    registry.serve({(offer.name, offer.kind): provider})
    kernel.check(device)
    if device.type == "cuda":
        torch.cuda.synchronize()
    if offer.identity and not provider.used:
        raise Unavailable(
            "its self-check never called it", "Give `check` an input that the kernel takes."
        )


def _make_context(device: torch.device) -> None:
    try:
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)
    except RuntimeError as error:
        gist = str(error).partition("\n")[0]
        raise Unavailable(
            f"its self-check could not use the GPU beside this job ({gist})",
            "If the GPU is full or admits one process at a time (EXCLUSIVE_PROCESS), run "
            "`megatron kernels build` on it once before the job. The cache keeps the result.",
            str(error),
        ) from None


def _import_kernel(name: str, module: str, file: str | None) -> registry.Kernel:
    if name not in registry.registered() and module not in ("__main__", "__mp_main__"):
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not module.startswith(error.name or "?"):
                raise
    if name not in registry.registered() and file:  # a script, or a module loaded by its path
        runpy.run_path(file, run_name="__kernel_check__")
    if name not in registry.registered():
        raise Unavailable(
            f"importing {module} does not register it, so it cannot be checked",
            "Call `register` at the top level of the file that defines `check`.",
        )
    return registry.registered()[name]


class _Watched:
    """Stands in for a provider, and notes whether the check reached it."""

    def __init__(self, provider: Any) -> None:
        self._provider, self.used = provider, False

    def __getattr__(self, attribute: str) -> Any:
        found = getattr(self._provider, attribute)
        self.used |= callable(found)
        return found

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        result = self._provider(*arguments, **options)
        self.used |= result is not None
        return result
