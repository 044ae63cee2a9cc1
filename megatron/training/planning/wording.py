"""Sizes and tables, as a plan prints them."""

from collections.abc import Sequence


def size(count: float) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]
    power = min(max(0, (int(count).bit_length() - 1) // 10), len(units) - 1)
    return f"{count / 1024**power:,.{2 if power else 0}f} {units[power]}"


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Indented lines, with each column aligned to the right."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "".join(f"{cell!s:>{width + 2}}" for cell, width in zip(row, widths, strict=True))
        for row in rows
    ]
