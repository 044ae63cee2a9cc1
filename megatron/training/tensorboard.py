"""TensorBoard events, under Megatron-LM's tags."""

from collections.abc import Mapping

from megatron.runtime import console
from megatron.training.callbacks import Callback, Evaluation, StepReport
from megatron.training.log_lines import memory_bytes, perplexity, scalars, teraflops
from megatron.training.recipe import Setup
from megatron.training.trainer import Trainer


def tensorboard_callbacks(setup: Setup) -> list[Callback]:
    if not setup.config.logging.tensorboard_dir:
        return []
    try:
        return [TensorBoard(setup)]
    except (ImportError, OSError) as error:
        console.warn(
            f"--tensorboard-dir gets no events: {error}. It needs a writable folder, and "
            "`pip install tensorboard`.",
            every_rank=True,
        )
        return []


class TensorBoard(Callback):
    def __init__(self, setup: Setup) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._setup, self._config = setup, setup.config.logging
        folder, queue = self._config.tensorboard_dir, self._config.tensorboard_queue_size
        self.writer = SummaryWriter(folder, max_queue=queue)

    def after_step(self, trainer: Trainer, report: StepReport) -> None:
        config, setup = self._config, self._setup
        if report.iteration % config.tensorboard_log_interval:
            return
        values = {
            "learning-rate": report.lr,
            "batch-size": report.batch_size,
            **scalars(report.metrics),
            "loss-scale": report.loss_scale if config.log_loss_scale_to_tensorboard else None,
            "grad-norm": report.grad_norm,
            "num-zeros": report.num_zeros,
            "params-norm": report.params_norm,
            "world-size": setup.job.world_size if config.log_world_size_to_tensorboard else None,
        }
        self._write(values, report.iteration, report.consumed_samples)
        if config.log_timers_to_tensorboard:
            rate = teraflops(setup, report.batch_size, report.seconds)
            self._write({"iteration-time": report.seconds, "throughput": rate}, report.iteration)
        if config.log_memory_to_tensorboard:
            sizes = memory_bytes(setup.mesh.device).items()
            tags = {f"mem-{name.replace(' ', '-')}-bytes": size for name, size in sizes}
            self._write(tags, report.iteration)

    def after_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        for name, value in scalars(evaluation.metrics).items():
            values = {f"{name} {evaluation.part}": value}
            if self._config.log_validation_ppl_to_tensorboard:
                values[f"{name} {evaluation.part} ppl"] = perplexity(value)
            self._write(values, evaluation.iteration, evaluation.consumed_samples)

    def close(self) -> None:
        self.writer.close()

    def _write(
        self, values: Mapping[str, float | None], iteration: int, samples: int | None = None
    ) -> None:
        for tag, value in values.items():
            if value is not None:
                self.writer.add_scalar(tag, value, iteration)
                if samples is not None:
                    self.writer.add_scalar(f"{tag} vs samples", value, samples)
