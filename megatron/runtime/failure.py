"""How a command ends: the message, the exit status, and torchrun's failure summary."""

import contextlib
from collections.abc import Iterator

from megatron.config.errors import KeelError
from megatron.runtime import console


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Turn a failure inside the block into its message and exit status."""
    try:
        yield
    except KeelError as error:
        console.note(f"ERROR: {error}")
        raise SystemExit(error.exit_status) from None
