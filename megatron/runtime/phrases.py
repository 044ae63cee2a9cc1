"""How messages spell lists of ranks and lengths of time."""

from collections.abc import Iterable, Sequence

_MOST_RUNS = 12


def ranks(numbers: Iterable[int]) -> str:
    """Such as "rank 2", "ranks 0, 1, 3" or "ranks 0-511, 513-1023"."""
    ordered = sorted(numbers)
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    words = [
        f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run))
        for run in runs[:_MOST_RUNS]
    ]
    rest = sum(map(len, runs[_MOST_RUNS:]))
    listed = ", ".join(words) + (f" and {rest} more" if rest else "")
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"


def some(words: Iterable[str], most: int = 4) -> str:
    """The first few distinct `words`, and how many are left out."""
    distinct = list(dict.fromkeys(words))
    rest = len(distinct) - most
    return ", ".join(distinct[:most]) + (f" and {rest} more" if rest > 0 else "")


def verb(subjects: Sequence[object], one: str, several: str) -> str:
    return one if len(subjects) == 1 else several


def plural(noun: str) -> str:
    """A symbol, such as "B", stays as it is."""
    if not noun[-1:].islower() or noun.endswith("s"):
        return noun
    return noun + ("es" if noun.endswith("ch") else "s")


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 2 else f"{seconds:.2g} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    if seconds < 2 * 86400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"
