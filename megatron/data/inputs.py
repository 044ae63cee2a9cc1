"""Finding a corpus's files, and opening one as text whatever its compression."""

import bz2
import codecs
import glob
import gzip
import importlib
import io
import lzma
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron.config.data import CorpusConfig
from megatron.config.errors import UsageError
from megatron.data.indexed import MANIFEST_SUFFIX
from megatron.runtime import console

_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".txt": "text",
    ".parquet": "parquet",
}
_PACKED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
# UTF-32's little-endian mark starts like UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Files that would otherwise pass for text: where their signature is, the signature, and the advice.
_NOT_TEXT = (
    (0, b"PK\x03\x04", "a zip archive. Unpack it, and give its folder"),
    (257, b"ustar\x0000", "a tar archive. Unpack it, and give its folder"),
    (257, b"ustar  \0", "a tar archive. Unpack it, and give its folder"),
    (0, b"version https://git-lfs", "only a Git LFS pointer. Fetch it with `git lfs pull`"),
)


def format_by_name(path: Path) -> str | None:
    name = Path(path.name.lower())
    return _FORMATS.get(name.with_suffix("").suffix if name.suffix in _PACKED else name.suffix)


def find_files(config: CorpusConfig) -> list[Path]:
    """The files of --input, in the order given. Those of a glob or a folder go by name."""
    files: dict[Path, Path] = {}
    problems, repeated = [], 0
    for word in map(os.path.expanduser, config.input):
        matches = [word] if os.path.exists(word) else sorted(glob.glob(word, recursive=True))
        found = [
            file
            for match in map(Path, matches)
            for file in (_in_folder(match, config) if match.is_dir() else [match])
        ]
        if not found:
            problems.append(
                f"--input {word} has no {', '.join(_FORMATS)} files. To read files with other "
                "names, add --input-format."
                if matches
                else f"--input {word} matches no file. Check the path."
            )
        # A pattern with ** matches both a folder and the files in it.
        for file in dict.fromkeys(found):
            repeated += file.resolve() in files
            files.setdefault(file.resolve(), file)
    if problems:
        raise UsageError(*problems)
    if repeated:
        console.warn(f"--input names {repeated:,} files more than once. Each is read once.")
    return list(files.values())


def _in_folder(folder: Path, config: CorpusConfig) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        raise UsageError(f"--input {error.filename} cannot be listed: {error.strerror}.")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # links can form loops
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    others = []
    for file in sorted(files):
        if not file.name.endswith(MANIFEST_SUFFIX) and (
            config.input_format or format_by_name(file)
        ):
            yield file
        else:
            others.append(file)
    if others:
        console.note(f"Passing over {len(others):,} other files in {folder}, such as {others[0]}.")


def open_text(raw: io.BufferedReader, encoding: str) -> io.TextIOWrapper:
    """Every kind of line end reads as \\n, and a byte that is not text as a lone surrogate."""
    head, stream = raw.peek(10), raw
    unpacked: Any = None
    if head.startswith(b"\x1f\x8b"):
        unpacked = gzip.GzipFile(fileobj=raw)
    elif head.startswith(b"\xfd7zXZ\0"):
        unpacked = lzma.LZMAFile(raw)  # noqa: SIM115
    elif head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        unpacked = bz2.BZ2File(raw)
    elif head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        unpacked = _Zstandard(raw)
    if unpacked is not None:
        stream = io.BufferedReader(unpacked, 1 << 16)
    head = stream.peek(265)
    for place, signature, advice in _NOT_TEXT:
        if head.startswith(signature, place):
            raise UsageError(f"{raw.name} is {advice}.")
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    return io.TextIOWrapper(stream, marked or encoding, "surrogateescape")


def optional_library(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise UsageError(
            f"Reading {purpose} needs {package}. Run `pip install {package}`."
        ) from None


class _Zstandard(io.RawIOBase):
    """All frames of a zstd file. The library's own reader takes a truncated file for whole."""

    def __init__(self, source: io.BufferedReader) -> None:
        self._library = optional_library("zstandard", "zstd files")
        self._decompressor = self._library.ZstdDecompressor(max_window_size=2**31)
        self._source, self._ready = source, memoryview(b"")
        self._frame = self._decompressor.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            ended = self._frame.eof
            packed = (ended and self._frame.unused_data) or self._source.read(1 << 13)
            if not packed:
                if ended:
                    return 0
                raise EOFError("it ends in the middle of a zstd frame")
            if ended:
                self._frame = self._decompressor.decompressobj()
            try:
                self._ready = memoryview(self._frame.decompress(packed))
            except self._library.ZstdError as error:
                raise OSError(str(error)) from None
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count
