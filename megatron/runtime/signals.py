"""SIGTERM as a request to save and stop."""

import signal
from typing import Any


class StopSignal:
    """Inside the block, SIGTERM sets `received` instead of ending the process.

    Only this rank knows: ranks must agree before they act on it.
    """

    def __init__(self) -> None:
        self.received = False
        self._previous: Any = None

    def __enter__(self) -> "StopSignal":
        self._previous = signal.signal(signal.SIGTERM, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        # torchrun repeats the signal once the first rank has exited, which must not turn the
        # others' orderly stop into a failure.
        if not self.received:
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)

    def _receive(self, *details: object) -> None:
        self.received = True
