"""A callback: save and stop once validation has not improved for a while.

torchrun --nproc-per-node 8 examples/forks/early_stopping.py FLAGS --patience 3
"""

import math
from dataclasses import dataclass

from megatron.config import Section, flag
from megatron.training import Callback, Recipe, pretrain


@dataclass(frozen=True, kw_only=True)
class EarlyStoppingConfig(Section):
    title = "Early stopping"

    patience: int = flag(3, "Validations without improvement that end the run.", minimum=1)
    min_improvement: float = flag(0.0, "A smaller drop in the loss does not count.", minimum=0)


class EarlyStopping(Callback):
    """Every rank gets the same metrics. The count starts anew when a run resumes."""

    def __init__(self):
        self.best, self.misses = math.inf, 0

    def after_evaluation(self, trainer, evaluation):
        config, loss = trainer.config[EarlyStoppingConfig], evaluation.metrics["lm loss"]
        if evaluation.final:
            return
        self.misses = 0 if loss < self.best - config.min_improvement else self.misses + 1
        self.best = min(self.best, loss)
        if self.misses >= config.patience:
            trainer.request_stop()


if __name__ == "__main__":
    pretrain(Recipe(), callbacks=[EarlyStopping()], sections=[EarlyStoppingConfig])
