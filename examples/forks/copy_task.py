"""A custom dataset: each sample is random ids and then the same again, and only the copy is scored.

torchrun --nproc-per-node 8 examples/forks/copy_task.py FLAGS --tokenizer-type NullTokenizer \
    --vocab-size 64
"""

import numpy as np
import torch

from megatron.training import Recipe, pretrain


class CopyTask(torch.utils.data.Dataset):
    """An item depends only on its number, so any layout, and a resumed run, see the same data."""

    def __init__(self, samples, seq_length, vocab_size, seed):
        self.samples, self.seq_length = samples, seq_length
        self.vocab_size, self.seed = vocab_size, seed
        # Ranks compare this before training. It is optional.
        self.fingerprint = f"copy task {samples} {seq_length} {vocab_size} {seed}"

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        half = self.seq_length // 2 + 1
        ids = np.random.default_rng([*self.seed, index]).integers(self.vocab_size, size=half)
        window, positions = np.tile(ids, 2)[: self.seq_length + 1], np.arange(self.seq_length)
        return {
            "tokens": window[:-1],
            "labels": window[1:],
            "loss_mask": (positions >= half - 1).astype(np.float32),
            "position_ids": positions,
        }


def datasets_provider(setup):
    config = setup.config
    shape = config.data.seq_length, setup.tokenizer.vocab_size
    return [
        CopyTask(samples, *shape, seed=(config.training.seed, part)) if samples else None
        for part, samples in enumerate(config.sample_counts)
    ]


if __name__ == "__main__":
    pretrain(Recipe(datasets=datasets_provider))
