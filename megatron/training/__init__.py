"""The training loop, evaluation and metrics."""

from megatron.training.batch import Batch, get_batch
from megatron.training.callbacks import Callback, Evaluation, StepReport
from megatron.training.launch import pretrain
from megatron.training.recipe import Recipe, Setup
from megatron.training.trainer import Trainer

__all__ = [
    "Batch",
    "Callback",
    "Evaluation",
    "Recipe",
    "Setup",
    "StepReport",
    "Trainer",
    "get_batch",
    "pretrain",
]
