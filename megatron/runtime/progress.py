"""Named phases of work. Work that shows progress is never taken for a hang."""

import contextlib
from collections.abc import Iterator


class Phase:
    """What a rank is doing, and how far it has come."""

    def __init__(self, name: str, total: int | None, unit: str) -> None:
        self.name, self.total, self.unit, self.done = name, total, unit, 0

    def advance(self, count: int = 1) -> None:
        self.done += count


@contextlib.contextmanager
def phase(name: str, total: int | None = None, unit: str = "") -> Iterator[Phase]:
    """Mark a stretch of work, such as "building kernels". Phases nest, and need no job."""
    yield Phase(name, total, unit)
