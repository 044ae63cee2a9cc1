"""Flags for watching a run."""

from dataclasses import dataclass

from megatron.config.flags import Section, flag


@dataclass(frozen=True, kw_only=True)
class LoggingConfig(Section):
    title = "Logging"

    log_interval: int = flag(100, "Updates between log lines.", minimum=1)
    log_throughput: bool = flag(False, "Add TFLOP/s per GPU to the line.")
    log_params_norm: bool = flag(False, "Add the norm of the weights.")
    log_num_zeros_in_grad: bool = flag(False, "Add the number of zeros in the gradient.")
    metrics_file: str | None = flag(
        None, "Append a JSON object per log line and evaluation to this file.", per_node=True
    )
    tensorboard_dir: str | None = flag(None, "Write TensorBoard events here.", per_node=True)
    tensorboard_log_interval: int = flag(1, "Updates between TensorBoard points.", minimum=1)
    tensorboard_queue_size: int = flag(1000, "Events held before they are written.", minimum=1)
    log_timers_to_tensorboard: bool = flag(False, "Also write iteration time and throughput.")
    log_memory_to_tensorboard: bool = flag(False, "Also write memory counters.")
    log_validation_ppl_to_tensorboard: bool = flag(False, "Also write validation perplexity.")
    log_world_size_to_tensorboard: bool = flag(False, "Also write the number of ranks.")
    log_loss_scale_to_tensorboard: bool = flag(
        True,
        "Do not write the loss scale.",
        name="--no-log-loss-scale-to-tensorboard",
        aliases=["--disable-log-loss-scale-to-tensorboard"],
    )
