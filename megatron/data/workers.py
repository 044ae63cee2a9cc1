"""Forked worker processes that cannot hang their parent, and never outlive it."""

import contextlib
import fcntl
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from megatron.config.errors import KeelError, RunError

# A launcher, a scheduler or Ctrl-C signals the whole process group. What happens then is the
# parent's decision: it may need more data to finish its step and save.
_PARENTS_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


class Worker:
    """Runs `serve(receive, send)` in a child. Each has pipes of its own, so its death is seen."""

    def __init__(
        self, name: str, serve: Callable[[Callable[[], Any], Callable[[Any], None]], None]
    ) -> None:
        self.name = name
        their_tasks, self._tasks = multiprocessing.Pipe(duplex=False)
        self.results, their_results = multiprocessing.Pipe(duplex=False)
        for pipe in (self._tasks, self.results):
            with contextlib.suppress(OSError, AttributeError):  # fewer switches, where allowed
                fcntl.fcntl(pipe.fileno(), fcntl.F_SETPIPE_SZ, 1 << 19)
        parent = os.getpid()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PARENTS_SIGNALS)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # a fork beside threads
                self.pid = os.fork()
            if self.pid == 0:
                _run_child(serve, their_tasks, their_results, parent)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        their_tasks.close()
        their_results.close()
        self.close = multiprocessing.util.Finalize(
            self, _end, (self.pid, self._tasks, self.results), exitpriority=0
        )

    def send(self, task: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` tells how it died
            self._tasks.send(task)

    def receive(self, doing: str, timeout: float) -> Any:
        """The next result. What the worker raised is raised here."""
        if not self.results.poll(timeout):
            raise RunError(
                f"{self.name} (pid {self.pid}) gave nothing for {timeout:g} s while {doing}. "
                "It is stopped or stuck: check that the data's file system responds."
            )
        try:
            result = self.results.recv()
        except (EOFError, OSError):
            raise RunError(
                f"{self.name} (pid {self.pid}) {_fate(self.close())} while {doing}."
            ) from None
        if isinstance(result, KeelError):
            raise result
        return result


def _run_child(
    serve: Callable[..., None], tasks: Connection, results: Connection, parent: int
) -> None:
    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    try:
        threading.Thread(target=follow_parent, daemon=True).start()
        serve(tasks.recv, results.send)
    except KeelError as error:
        results.send(error)
    except BaseException:
        results.send(RunError(f"A data worker failed:\n{traceback.format_exc().rstrip()}"))
    finally:
        os._exit(0)


def _end(pid: int, *pipes: Connection) -> int | None:
    """Kill the worker if it still lives, and return its exit code."""
    for pipe in pipes:
        pipe.close()
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + 5  # a process inside a dead mount cannot be killed
        while time.monotonic() < deadline:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.002)
    return None


def _fate(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with status {code}"
    hints = {
        signal.SIGKILL: " (the usual cause is too little memory: use fewer workers)",
        signal.SIGBUS: " (a mapped file shrank or its file system failed: see --no-mmap-bin-files)",
    }
    killer = signal.Signals(-code)
    return f"was killed by {killer.name}{hints.get(killer, '')}"
