"""Uses the names of Megatron-LM 0.19: a config container, no model provider, and a local loss."""

import torch

from megatron.core import mpu
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.enums import ModelType
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer
from megatron.core.utils import (
    StragglerDetector,
    get_attr_wrapped_model,
    get_batch_on_this_cp_rank,
    get_batch_on_this_tp_rank,
)
from megatron.training import get_args, inprocess_restart, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.utils import get_blend_and_blend_per_split, is_first_or_last_pipeline_stage

watch = StragglerDetector()


def datasets(counts, vp_stage=None):
    args = get_args()
    blend, per_split = get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=blend,
        blend_per_split=per_split,
        split=args.split,
        tokenizer=build_tokenizer(args),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=False,
        full_validation=args.full_validation,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, counts, lambda: True, config).build()


def step(iterator, model):
    batch = {}
    with watch(bdata=True):
        if is_first_or_last_pipeline_stage(get_attr_wrapped_model(model, "vp_stage")):
            batch = {} if mpu.get_tensor_model_parallel_rank() else next(iterator)
            batch = get_batch_on_this_tp_rank(batch, cp_size=get_args().context_parallel_size)
            batch = get_batch_on_this_cp_rank(batch, is_hybrid_cp=False)
    scored = batch.get("loss_mask")

    def loss(token_losses):
        total, tokens = (token_losses.view(-1) * scored.view(-1)).sum(), scored.sum().int()
        get_rerun_state_machine().validate_result(total, torch.isnan, "NaN", tolerance=0.0)
        return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}

    inputs = batch.get("tokens"), batch.get("position_ids"), None
    output = model(*inputs, labels=batch.get("labels"), loss_mask=scored, packed_seq_params=None)
    return output, loss


pretrain, store = inprocess_restart.maybe_wrap_for_inprocess_restart(pretrain)
args = parse_and_validate_args(args_defaults={"tokenizer_type": "GPT2BPETokenizer"})
container = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
pretrain(container, datasets, ModelType.encoder_or_decoder, step, store=store)
