"""A peer: torchtitan 0.2.2's trainer and Llama, with model and loss compiled."""

import contextlib
import dataclasses
import itertools
import tempfile

import torch
from step_baseline import median_seconds, random_batches
from step_workloads import Workload
from torch.distributed.device_mesh import init_device_mesh
from torchtitan.config import JobConfig
from torchtitan.models import llama3
from torchtitan.models.llama3.infra.parallelize import apply_fsdp
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer


def register(work: Workload, device: str, fsdp: bool) -> None:
    stock, batches = llama3.get_train_spec(), random_batches(work, "cpu")
    shape = llama3.TransformerModelArgs(
        dim=work.hidden,
        n_layers=work.layers,
        n_heads=work.heads,
        n_kv_heads=work.kv_heads,
        vocab_size=work.vocabulary,
        # It takes no MLP width, but rounds this small one up to the next multiple.
        ffn_dim_multiplier=0.1,
        multiple_of=work.mlp,
    )

    def parallelize(model: torch.nn.Module, *settings: object) -> torch.nn.Module:
        model = stock.parallelize_fn(model, *settings)
        if fsdp:  # as on several ranks; by itself it uses autocast on one
            mesh, dtypes = init_device_mesh(device, (1,)), (torch.bfloat16, torch.float32)
            apply_fsdp(model, mesh, *dtypes, pp_enabled=False, reshard_after_forward_policy="never")
        return model

    spec = dataclasses.replace(
        stock,
        model_args={"workload": shape},
        parallelize_fn=parallelize,
        build_dataloader_fn=lambda **_: (({"input": x}, y) for x, y in itertools.cycle(batches)),
        build_tokenizer_fn=None,
        state_dict_adapter=None,
    )
    register_train_spec("benchmark", spec)


def step_seconds(work: Workload, device: str, steps: int, *, fsdp: bool) -> float:
    register(work, device, fsdp)
    config = JobConfig()
    config.model.name, config.model.flavor = "benchmark", "workload"
    config.training.seq_len = work.sequence
    config.training.local_batch_size = work.micro_batch
    config.training.global_batch_size = work.global_batch
    config.optimizer.lr, config.lr_scheduler.warmup_steps = 1e-4, 0
    config.compile.enable, config.compile.components = True, ["model", "loss"]
    config.activation_checkpoint.mode = "none"
    config.metrics.log_freq = 1000  # logging waits for the GPU, and resets its peak memory
    with tempfile.TemporaryDirectory() as config.job.dump_folder:
        trainer = Trainer(config)
        if fsdp:
            trainer.maybe_enable_amp = contextlib.nullcontext()
        batches = trainer.batch_generator(trainer.dataloader)

        def step() -> None:
            trainer.step += 1
            trainer.train_step(batches)

        return median_seconds(step, trainer.model_parts[0], work, device, steps)
