"""Megatron's dataset files: token ids in PREFIX.bin, and where each sequence lies in PREFIX.idx."""

import array
import contextlib
import functools
import mmap
import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megatron.config.errors import UsageError
from megatron.runtime.atomic import private_name, sync
from megatron.runtime.progress import phase

_MAGIC, _OLD_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_OLD_HEADER = struct.Struct(
    "<8s6Q"
)  # magic, version, dtype, width, sequences, sizes, documents + 1
_DTYPES = {
    code: np.dtype(name)
    for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}
_STEP = 1 << 20  # entries handled at a time, so that memory stays flat
MANIFEST_SUFFIX = ".manifest.json"


def token_dtype(vocab_size: int) -> np.dtype:
    return _DTYPES[8 if vocab_size < 65500 else 4]


def map_file(path: str | Path) -> np.ndarray:
    """A file's bytes, read from disk only when they are touched."""
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return np.empty(0, np.uint8)
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


class IndexedDataset:
    """Sequences of tokens: `dataset[i]` is sequence i.

    `sequence_lengths` counts tokens, `sequence_pointers` are byte offsets into the .bin, and
    `document_indices` is 0 and then the number of sequences up to the end of each document.
    """

    def __init__(self, prefix: str | Path, *, mmap: bool = True) -> None:
        self.prefix, self._mmap = str(prefix), mmap
        self.bin_path, self.idx_path = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        self.repaired = False
        try:
            index, size = map_file(self.idx_path), self.bin_path.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(absence(self.prefix)) from None
        except OSError as error:
            raise UsageError(f"The dataset {prefix} cannot be read: {error}.") from None
        self._read_index(index)
        self._check_size(size)

    def __len__(self) -> int:
        return len(self.sequence_lengths)

    def __getitem__(self, sequence: int) -> np.ndarray:
        return self.get(sequence)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), mmap=self._mmap), (self.prefix,)

    def get(self, sequence: int, offset: int = 0, length: int | None = None) -> np.ndarray:
        """Tokens of one sequence from `offset` on, at most `length` of them."""
        left = max(int(self.sequence_lengths[sequence]) - offset, 0)
        start = int(self.sequence_pointers[sequence]) // self.dtype.itemsize + offset
        return self.read(start, left if length is None else min(length, left))

    def read(self, start: int, count: int) -> np.ndarray:
        """Tokens by their position in the whole .bin."""
        if self._mmap:
            return self._tokens[start : start + count]
        width = self.dtype.itemsize
        content = os.pread(self._descriptor, count * width, start * width)
        if len(content) < count * width:
            raise UsageError(f"{self.bin_path} became shorter while in use. Restore it.")
        return np.frombuffer(content, self.dtype)

    def tokens_before(self, sequence: int) -> int:
        if sequence == len(self):
            return self.token_count
        return int(self.sequence_pointers[sequence]) // self.dtype.itemsize

    def checked_lengths(self) -> Iterator[np.ndarray]:
        """All lengths, piece by piece, each piece checked against its offsets."""
        position = 0
        for first in range(0, len(self), _STEP):
            lengths = self.sequence_lengths[first : first + _STEP]
            pointers, position = _pointers(lengths, self.dtype, position)
            wrong = (lengths < 0) | (pointers != self.sequence_pointers[first : first + _STEP])
            if wrong.any():
                raise self._damaged(
                    f"sequence {first + int(wrong.argmax()):,} has a negative length, or does "
                    "not start where the one before it ends"
                )
            yield lengths

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        return map_file(self.bin_path).view(self.dtype)

    @functools.cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self.bin_path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _read_index(self, index: np.ndarray) -> None:
        head = index[: _OLD_HEADER.size].tobytes()
        if head.startswith(_MAGIC) and len(head) >= _HEADER.size:
            _, version, code, count, documents = _HEADER.unpack_from(head)
            position, layout = _HEADER.size, [("<i4", count), ("<i8", count), ("<i8", documents)]
        elif head.startswith(_OLD_MAGIC) and len(head) >= _OLD_HEADER.size:
            _, version, code, _, count, sizes, documents = _OLD_HEADER.unpack_from(head)
            if sizes != count:
                raise self._damaged("its items are not flat sequences of tokens")
            position = _OLD_HEADER.size + 8 * (count + 1)
            layout = [("<i8", count + 1), ("<i8", count), ("<i8", documents)]
        else:
            raise self._damaged("it does not start with a whole MMIDIDX or TNTIDX header")
        if version != 1 or code not in _DTYPES:
            raise self._damaged(
                f"it has version {version} and type code {code}, where token ids have version 1 "
                "and an integer type"
            )
        self.dtype = _DTYPES[code]
        needed = position + sum(np.dtype(kind).itemsize * entries for kind, entries in layout)
        if len(index) < needed:
            raise self._damaged(f"it is truncated, at {len(index):,} of {needed:,} bytes")
        arrays = []
        for kind, entries in layout:
            arrays.append(np.frombuffer(index, kind, entries, position))
            position += arrays[-1].nbytes
        if head.startswith(_OLD_MAGIC):
            arrays[:2] = arrays[1].astype(np.int32), arrays[0][:-1] * self.dtype.itemsize
        self.sequence_lengths, self.sequence_pointers, self.document_indices = arrays

    def _check_size(self, size: int) -> None:
        width = self.dtype.itemsize
        needed = 0
        if len(self):
            needed = int(self.sequence_pointers[-1]) + int(self.sequence_lengths[-1]) * width
        self.token_count = size // width
        if size < needed:
            raise UsageError(
                f"{self.bin_path} is truncated: it has {size:,} bytes, and its index needs "
                f"{needed:,}. Copy it again, or preprocess again."
            )
        if size > needed and (size % width or not self._count_end_tokens(size - needed)):
            raise UsageError(
                f"{self.bin_path} has {size:,} bytes, but its index covers {needed:,}. The two "
                "files are not from one run of preprocessing. Copy both again, or preprocess again."
            )

    def _count_end_tokens(self, surplus: int) -> bool:
        """Megatron-LM 23.06 wrote each end-of-document token but left it out of the lengths."""
        ends = np.unique(self.document_indices[self.document_indices > 0]) - 1
        if surplus != len(ends) * self.dtype.itemsize or ends[-1] >= len(self):
            return False
        lengths = self.sequence_lengths.copy()
        lengths[ends] += 1
        pointers, _ = _pointers(lengths, self.dtype, 0)
        probes = ends[:: max(len(ends) // 64, 1)]
        last = pointers[probes] // self.dtype.itemsize + lengths[probes] - 1
        if len({self.read(position, 1).tobytes() for position in last.tolist()}) != 1:
            return False
        self.sequence_lengths, self.sequence_pointers, self.repaired = lengths, pointers, True
        return True

    def _damaged(self, reason: str) -> UsageError:
        return UsageError(
            f"{self.idx_path} is not a usable index: {reason}. Copy it again, or preprocess again."
        )


def absence(prefix: str) -> str:
    """Which files of a dataset are missing, and what may have been meant."""
    missing = [
        f"{prefix}.{kind}" for kind in ("idx", "bin") if not Path(f"{prefix}.{kind}").exists()
    ]
    path = Path(prefix.removesuffix(".bin").removesuffix(".idx"))
    folder, start = (path, "") if path.is_dir() else (path.parent, path.name)
    near: list[str] = []
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(folder))
        near = [n[:-4] for n in names if n.startswith(start) and n.endswith(".idx") and n[0] != "."]
    advice = "Give the path without .bin or .idx, as `megatron preprocess` printed it."
    if "://" in prefix:
        advice = "Only files can be read: copy or mount the data."
    elif prefix.replace(".", "", 1).isdigit():
        advice = "If it is a weight, each prefix of the blend needs exactly one before it."
    elif len(missing) == 1:
        advice = "A dataset is both files. Copy the missing one, or preprocess again."
    elif near:
        advice = f"Did you mean {folder / near[0]}?"
    return f"There is no dataset at {prefix}: {' and '.join(missing)} cannot be found. {advice}"


def _pointers(lengths: np.ndarray, dtype: np.dtype, start: int) -> tuple[np.ndarray, int]:
    """The byte offset of each sequence, and the one after the last."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=bounds[1:])
    bounds *= dtype.itemsize
    bounds += start
    return bounds[:-1], int(bounds[-1])


def write_index(path: Path, dtype: np.dtype, lengths: np.ndarray, counts: np.ndarray) -> None:
    """`lengths` has the tokens of each sequence, and `counts` the sequences of each document."""
    code = next(code for code, known in _DTYPES.items() if known == dtype)
    with path.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(counts) + 1))
        file.write(np.ascontiguousarray(lengths, "<i4").data)
        position = 0
        for first in range(0, len(lengths), _STEP):
            pointers, position = _pointers(lengths[first : first + _STEP], dtype, position)
            file.write(pointers.data)
        file.write(bytes(8))
        position = 0
        for first in range(0, len(counts), _STEP):
            bounds = position + np.cumsum(counts[first : first + _STEP], dtype=np.int64)
            file.write(bounds.data)
            position = int(bounds[-1])


def publish(files: Sequence[tuple[Path | None, Path]]) -> None:
    """Rename (private, final) pairs; None removes a file. The last pair is the index.

    Any old index goes first and the new one comes last, so no moment shows a mixed dataset.
    """
    for private, _ in files:
        if private is not None:
            sync(private)
    files[-1][1].unlink(missing_ok=True)
    for private, final in files:
        if private is None:
            final.unlink(missing_ok=True)
        else:
            os.replace(private, final)
    sync(files[-1][1].parent)


class IndexedDatasetBuilder:
    """Writes a dataset. Nothing appears under its names before `finalize`."""

    def __init__(self, bin_path: str | Path, dtype: DTypeLike = np.int32) -> None:
        self.dtype = np.dtype(dtype)
        if self.dtype not in _DTYPES.values():
            raise ValueError(f"Token ids cannot be stored as {self.dtype}. Use uint16 or int32.")
        self._final = Path(bin_path)
        self._private = private_name(self._final)
        self._file = self._private.open("wb")
        self._lengths, self._counts, self._pending = array.array("i"), array.array("i"), 0
        self.discard = weakref.finalize(self, _discard, self._file, self._private, os.getpid())

    def add_item(self, tokens: ArrayLike) -> None:
        """Add one sequence to the current document."""
        self._lengths.append(self._write(tokens))
        self._pending += 1

    def end_document(self) -> None:
        self._counts.append(self._pending)
        self._pending = 0

    def add_document(self, tokens: ArrayLike, lengths: Sequence[int]) -> None:
        """Add a whole document: its tokens, and the length of each of its sequences."""
        if sum(lengths) != np.size(np.asarray(tokens)):
            raise ValueError(f"The lengths add up to {sum(lengths)}, not to the number of tokens.")
        self._write(tokens)
        self._lengths.extend(lengths)
        self._pending += len(lengths)
        self.end_document()

    def add_index(self, prefix: str | Path) -> None:
        """Add all of another dataset."""
        other = IndexedDataset(prefix, mmap=False)
        if self._pending:
            self.end_document()
        for lengths in other.checked_lengths():
            self._lengths.frombytes(lengths.tobytes())
        self._counts.frombytes(np.diff(other.document_indices).astype(np.int32).tobytes())
        self._pending = len(other) - int(other.document_indices[-1:].sum())
        with phase(f"copying {prefix}", other.token_count, "token") as copying:
            for start in range(0, other.token_count, 4 * _STEP):
                copying.advance(
                    self._write(other.read(start, min(4 * _STEP, other.token_count - start)))
                )

    def finalize(self, idx_path: str | Path, manifest: str | None = None) -> None:
        """Publish the dataset, with the text of its manifest if it has one."""
        final = Path(idx_path)
        beside = final.with_name(final.stem + MANIFEST_SUFFIX)
        index, notes = private_name(final), private_name(beside)
        try:
            if self._pending:
                self.end_document()
            self._file.truncate()  # sets the size after a closing hole
            self._file.close()
            write_index(index, self.dtype, np.asarray(self._lengths), np.asarray(self._counts))
            if manifest is not None:
                notes.write_text(manifest)
            publish(
                [
                    (self._private, self._final),
                    (notes if manifest else None, beside),
                    (index, final),
                ]
            )
        finally:
            index.unlink(missing_ok=True)
            notes.unlink(missing_ok=True)
            self.discard()

    def _write(self, tokens: ArrayLike) -> int:
        given = np.asarray(tokens).ravel()
        stored = given.astype(self.dtype, copy=False)
        if stored is not given and not np.array_equal(stored, given):
            raise ValueError(f"Token ids up to {given.max()} do not fit in {self.dtype}.")
        if len(stored) >= _STEP and not stored[0] and not stored.any():
            self._file.seek(stored.nbytes, os.SEEK_CUR)  # a sparse file stays sparse
        else:
            self._file.write(stored.data)
        return len(stored)


def _discard(file: Any, path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must leave it alone
        with contextlib.suppress(OSError):
            file.close()
        path.unlink(missing_ok=True)
