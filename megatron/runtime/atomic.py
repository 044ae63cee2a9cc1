"""Files that appear whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


def private_name(path: Path) -> Path:
    """A hidden name beside `path` that no other process, on any host, will choose."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a private path to write. It becomes `path` if the block ends well."""
    private = private_name(path)
    try:
        yield private
        sync(private)
        os.replace(private, path)
        sync(path.parent)
    finally:
        private.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as private:
        private.write_text(text, encoding="utf-8")
