"""Messages for the person who reads the job's output."""

import sys
from typing import TextIO

_rank = 0


def set_rank(rank: int) -> None:
    global _rank
    _rank = rank


def write(message: str, stream: TextIO | None = None) -> None:
    """Print from this rank, in one write, so that lines of different ranks never mix."""
    stream = stream or sys.stdout
    stream.write(message + "\n")
    stream.flush()


def say(message: str) -> None:
    """Print once per job, from rank 0."""
    if _rank == 0:
        write(message)


def note(message: str) -> None:
    """Print from this rank, on stderr."""
    write(message, sys.stderr)


def warn(message: str, *, every_rank: bool = False) -> None:
    """Print a warning on stderr, from rank 0 unless it is about the calling rank."""
    if every_rank or _rank == 0:
        note(f"WARNING: {message}")
