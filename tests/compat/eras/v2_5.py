"""Uses the names of Megatron-LM v2.5: `mpu` has everything, and the loss comes from the logits."""

import torch

from megatron import get_args, get_tokenizer, mpu
from megatron.data.gpt_dataset import build_train_valid_test_datasets
from megatron.model import GPTModel
from megatron.training import pretrain
from megatron.utils import (
    average_losses_across_data_parallel_group,
    get_ltor_masks_and_position_ids,
)


def model(pre_process=True, post_process=True):
    return GPTModel(
        num_tokentypes=0, parallel_output=True, pre_process=pre_process, post_process=post_process
    )


def datasets(counts):
    args = get_args()
    if mpu.get_tensor_model_parallel_rank():
        return None, None, None
    return build_train_valid_test_datasets(
        data_prefix=args.data_path,
        data_impl=args.data_impl,
        splits_string=args.split,
        train_valid_test_num_samples=counts,
        seq_length=args.seq_length,
        seed=args.seed,
        skip_warmup=not args.mmap_warmup,
    )


def step(iterator, model):
    args = get_args()
    text = mpu.broadcast_data(["text"], iterator and next(iterator), torch.int64)["text"]
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    resets = args.reset_position_ids, args.reset_attention_mask, args.eod_mask_loss
    hidden, scored, places = get_ltor_masks_and_position_ids(tokens, get_tokenizer().eod, *resets)

    def loss(logits):
        mean = (mpu.vocab_parallel_cross_entropy(logits, labels) * scored).sum() / scored.sum()
        return mean, {"lm loss": average_losses_across_data_parallel_group([mean])[0]}

    return model(tokens, places, hidden), loss


pretrain(datasets, model, step, args_defaults={"tokenizer_type": "GPT2BPETokenizer"})
