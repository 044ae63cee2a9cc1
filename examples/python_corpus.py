"""Real text that every machine has: this Python's library sources and reference topics.

python examples/python_corpus.py write corpus.jsonl
python examples/python_corpus.py judge DATASET_PREFIX metrics.jsonl
"""

import json
import random
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from megatron.data import IndexedDataset


def documents() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    packages = ("", "asyncio", "email", "http", "importlib", "json", "logging", "multiprocessing")
    for package in packages:
        for path in sorted((library / package).glob("*.py")):
            yield path.read_text(encoding="utf-8", errors="replace")
    try:
        from pydoc_data.topics import topics
    except ImportError:  # some distributions leave it out
        return
    yield from topics.values()


def write(path: str) -> None:
    texts = [text for text in documents() if text.strip()]
    random.Random(0).shuffle(texts)  # the validation split is the end of the file
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    print(f"{len(texts)} documents, {sum(map(len, texts)) / 1e6:.1f} million characters")


def judge(prefix: str, metrics: str) -> None:
    """A model that knew only how often each token occurs would reach the unigram entropy."""
    dataset = IndexedDataset(prefix)
    counts = np.bincount(np.concatenate([dataset[index] for index in range(len(dataset))]))
    shares = counts[counts > 0] / counts.sum()
    entropy = -(shares * np.log(shares)).sum()
    records = [json.loads(line) for line in Path(metrics).read_text().splitlines()]
    loss = [record["validation_loss"] for record in records if "validation_loss" in record][-1]
    print(f"Validation loss {loss:.2f}, against a unigram entropy of {entropy:.2f} (nats a token)")
    if loss >= entropy:
        sys.exit("The model learned less than the tokens' frequencies.")


if __name__ == "__main__":
    {"write": write, "judge": judge}[sys.argv[1]](*sys.argv[2:])
