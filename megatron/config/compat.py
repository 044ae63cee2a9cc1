"""Flags of Megatron-LM and its forks that Keel knows but does not act on.

A hint cannot change results: it is accepted, and listed at start-up with the reason. A refused flag
would change them, so it stops the job. A name followed by `=` takes values.
"""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class ForeignFlag:
    name: str
    takes_values: bool
    reason: str
    refused: bool


_HINTS = {
    "Keel has one implementation, on plain PyTorch": """
        --use-mcore-models --use-legacy-models --transformer-impl= --enable-experimental
        --DDP-impl= --qknorm-impl= --no-pipeline-parallel --no-one-logger --use-mpi""",
    "attention always uses the fastest kernel that can serve": "--use-flash-attn",
    "softmax always runs in fp32, so scores need no rescaling": """
        --attention-softmax-in-fp32 --apply-query-key-layer-scaling --no-query-key-layer-scaling""",
    "gradients are always summed in fp32": "--accumulate-allreduce-grads-in-fp32",
    "the loss is always fused with the output layer": """
        --cross-entropy-loss-fusion --cross-entropy-fusion-impl=""",
    "Keel schedules its own transfers": """
        --no-overlap-p2p-communication --no-async-tensor-model-parallel-allreduce
        --ddp-average-in-collective --num-distributed-optimizer-instances= --cp-comm-type=""",
    "saved activations are split by --sequence-parallel": """
        --distribute-saved-activations --distribute-checkpointed-activations""",
    "replicas always start from equal weights, and draw their own dropout masks": """
        --data-parallel-random-init""",
    "Keel writes one format that any layout loads, and recognises others by itself": """
        --ckpt-format= --use-dist-ckpt --dist-ckpt-format= --auto-detect-ckpt-format
        --use-persistent-ckpt-worker --ckpt-fully-parallel-load --ckpt-fully-parallel-save
        --no-ckpt-fully-parallel-save --dist-ckpt-strictness= --dist-ckpt-optim-fully-reshardable
        --ckpt-assume-constant-structure""",
    "a dataset's first bytes tell its format": "--data-impl=",
    "the loader never makes a dense mask": "--no-create-attention-mask-in-dataloader",
    "loaders and indices need no tuning of this kind": """
        --valid-num-workers= --dataloader-fast-cache-load --dataloader-defer-npy-index-mmap
        --per-dataset-sequences-path=""",
    "the batch size is always written": "--log-batch-size-to-tensorboard",
}

_REFUSED = {
    "Use --train-data-path and its siblings": """
        --train-weighted-split-paths-path= --valid-weighted-split-paths-path=""",
    "Pad every sample to --seq-length, and mask the padding's loss": "--variable-seq-lengths",
    "Remove it, or add the feature in a fork": """
        --fp32-residual-connection --fp16-lm-cross-entropy --init-method-xavier-uniform""",
}


def _flags() -> Iterator[ForeignFlag]:
    for table in (_HINTS, _REFUSED):
        for reason, words in table.items():
            for word in words.split():
                yield ForeignFlag(word.rstrip("="), word.endswith("="), reason, table is _REFUSED)


FOREIGN_FLAGS = tuple(_flags())
