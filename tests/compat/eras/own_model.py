"""A model made of the parallel layers. Every stage calls its own layer `mix`."""

import torch

from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.data.gpt_dataset import build_train_valid_test_datasets
from megatron.training import get_args, pretrain
from megatron.training.arguments import core_transformer_config_from_args


class Bigram(torch.nn.Module):
    def __init__(self, pre_process, post_process):
        super().__init__()
        self.config = core_transformer_config_from_args(get_args())
        options = {"config": self.config, "init_method": self.config.init_method}
        words, hidden = get_args().padded_vocab_size, self.config.hidden_size
        self.pre_process, self.post_process = pre_process, post_process
        if pre_process:
            self.embed = tensor_parallel.VocabParallelEmbedding(words, hidden, **options)
        self.mix = torch.nn.Linear(hidden, hidden)
        if post_process:
            self.head = tensor_parallel.ColumnParallelLinear(hidden, words, **options)

    def set_input_tensor(self, x):
        self.x = x

    def forward(self, text):
        x = self.mix(self.embed(text[:-1]) if self.pre_process else self.x).tanh()
        if not self.post_process:
            return x
        return tensor_parallel.vocab_parallel_cross_entropy(self.head(x)[0], text[1:])


def datasets(counts):
    args = get_args()
    return build_train_valid_test_datasets(
        data_prefix=args.data_path,
        splits_string=args.split,
        train_valid_test_num_samples=counts,
        seq_length=args.seq_length,
        seed=args.seed,
    )


def step(iterator, model):
    output = model(next(iterator)["text"].t())
    return output, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach()})


pretrain(datasets, Bigram, ModelType.encoder_or_decoder, step)
