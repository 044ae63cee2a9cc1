"""Preprocessing beside a pure-Python GPT-2 BPE and the bare libraries, and its peak memory.

    python benchmarks/data_preprocess.py [--megabytes 100] [--workers 2] [--memory 100 1000]

The text is the running Python's library sources, repeated as needed. Each contender is a fresh
process on the same number of workers, timed from start to exit.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import regex


class PlainBPE:
    """GPT-2's encoding in pure Python, remembering each word, as Megatron-LM's tool works."""

    WORDS = regex.compile(
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    )

    def __init__(self, vocab_file, merge_file):
        self.ids = json.loads(Path(vocab_file).read_bytes())
        lines = Path(merge_file).read_text("utf-8").splitlines()[1:]
        self.ranks = {tuple(line.split()): rank for rank, line in enumerate(lines)}
        spare = itertools.count(256)
        self.letters = [
            chr(byte if chr(byte).isprintable() and byte != 32 else next(spare))
            for byte in range(256)
        ]
        self.merged = functools.cache(self.merge)

    def merge(self, word):
        parts = list(word)
        while known := [pair for pair in itertools.pairwise(parts) if pair in self.ranks]:
            best, place = min(known, key=self.ranks.get), 0
            while place < len(parts) - 1:
                if (parts[place], parts[place + 1]) == best:
                    parts[place : place + 2] = ["".join(best)]
                place += 1
        return parts

    def encode(self, text):
        ids = []
        for word in self.WORDS.findall(text):
            spelled = "".join(self.letters[byte] for byte in word.encode())
            ids.extend(self.ids[part] for part in self.merged(spelled))
        return ids


def encoder(name, folder):
    if name == "python":
        return PlainBPE(folder / "vocab.json", folder / "merges.txt").encode
    if name == "tokenizers":
        import tokenizers

        model = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        return lambda text: model.encode_batch_fast([text])[0].ids
    import tiktoken
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    ranks = data_gym_to_mergeable_bpe_ranks(str(folder / "merges.txt"), str(folder / "vocab.json"))
    model = tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={}
    )
    return model.encode_ordinary


def run_peer(name, folder, corpus, workers):
    """Only parses and tokenizes: unlike preprocessing, it keeps no order and writes nothing."""
    encode = encoder(name, folder)

    def share(turn):
        with open(corpus, "rb") as lines:
            for line in itertools.islice(lines, turn, None, workers):
                encode(json.loads(line)["text"])

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=share, args=(turn,)) for turn in range(workers)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(3600)
    sys.exit(any(process.exitcode != 0 for process in processes))


def write_corpus(path, megabytes):
    files = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    with path.open("w") as corpus:
        for file in itertools.cycle(file for file in files if "site-packages" not in file.parts):
            text = file.read_text("utf-8", "replace")
            for start in range(0, len(text), 4000):
                corpus.write(json.dumps({"text": text[start : start + 4000]}) + "\n")
            if corpus.tell() >= megabytes * 1e6:
                return


def measure(words):
    """Wall seconds, CPU seconds of all processes, and the largest process's peak in MB."""
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "false"}
    process = subprocess.Popen([sys.executable, *map(str, words)], env=environment, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: python {' '.join(map(str, words))}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=100, help="for speed; 0 skips it")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--memory", type=int, nargs="*", default=[], metavar="MEGABYTES")
    parser.add_argument("--gpt2", type=Path, help="a folder of GPT-2's tokenizer files")
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        run_peer(args.peer[0], args.gpt2, args.peer[1], args.workers)
    if args.gpt2 is None:
        from huggingface_hub import hf_hub_download

        for name in ("vocab.json", "merges.txt", "tokenizer.json"):
            args.gpt2 = Path(hf_hub_download("openai-community/gpt2", name)).parent
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus.jsonl")
        keel = ["-m", "megatron", "preprocess", "--input", corpus, "--append-eod"]
        keel += ["--output-prefix", f"{scratch}/out", "--workers", args.workers]
        bpe = ["--vocab-file", args.gpt2 / "vocab.json", "--merge-file", args.gpt2 / "merges.txt"]
        peer = [__file__, "--gpt2", args.gpt2, "--workers", args.workers, "--peer"]
        contenders = {
            "Keel, GPT2BPETokenizer": [*keel, *bpe],
            "bare tiktoken": [*peer, "tiktoken", corpus],
            "pure-Python BPE": [*peer, "python", corpus],
            "Keel, HuggingFaceTokenizer": [
                *keel,
                *("--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", args.gpt2),
            ],
            "bare tokenizers": [*peer, "tokenizers", corpus],
        }
        if args.megabytes:
            write_corpus(corpus, args.megabytes)
            print(f"{args.megabytes} MB on {args.workers} workers        wall s   CPU s")
            for name, words in contenders.items():
                wall, cpu, _ = measure(words)
                print(f"{name:<28}{wall:7.1f} {cpu:7.1f}", flush=True)
        for megabytes in args.memory:
            write_corpus(corpus, megabytes)
            print(f"{megabytes} MB of text: peak {measure([*keel, *bpe])[2]:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
