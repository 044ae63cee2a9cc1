"""Uses the names of Megatron-LM 0.5, whose loss is pooled over the context ranks and scaled."""

import torch

import megatron.model
from megatron import get_args, get_timers, get_tokenizer
from megatron.arguments import core_transformer_config_from_args
from megatron.core import mpu
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.enums import ModelType
from megatron.training import pretrain
from megatron.utils import (
    average_losses_across_data_parallel_group,
    get_batch_on_this_cp_rank,
    get_batch_on_this_tp_rank,
)


class Numbered(GPTDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"number": index}


def model(pre_process, post_process):
    config = core_transformer_config_from_args(get_args())
    return megatron.model.GPTModel(config, 0, True, pre_process, post_process)


def datasets(counts):
    args = get_args()
    config = GPTDatasetConfig(
        is_built_on_rank=lambda: mpu.get_tensor_model_parallel_rank() == 0,
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=args.data_path,
        blend_per_split=[args.train_data_path, args.valid_data_path, args.test_data_path],
        split=args.split,
        tokenizer=get_tokenizer(),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
    )
    built = BlendedMegatronDatasetBuilder(Numbered, counts, config).build()
    return built if config.is_built_on_rank() else [None] * 3


def step(iterator, model):
    with get_timers()("reading", log_level=2):
        batch = get_batch_on_this_cp_rank(get_batch_on_this_tp_rank(iterator))
    tokens, labels, scored, hidden, places = batch.values()

    def loss(token_losses):
        sums = torch.stack([(token_losses * scored).sum(), scored.sum()])
        torch.distributed.all_reduce(sums, group=mpu.get_context_parallel_group())
        mean = sums[0] / sums[1]
        logged = average_losses_across_data_parallel_group([mean])[0]
        return mean * get_args().context_parallel_size, {"lm loss": logged}

    return model(tokens, places, hidden, labels=labels), loss


pretrain(datasets, model, ModelType.encoder_or_decoder, step)
