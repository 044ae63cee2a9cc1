"""Experts for tests/plain_gpt.py, token by token in fp64, sharing no code with Keel."""

import math
from collections import defaultdict

import torch
import torch.nn.functional as F

from tests.plain_gpt import PlainGPT


class PlainMoE(PlainGPT):
    """`per_update` micro-batches make an update. `seen` has what each update should log."""

    def __init__(self, config, weights, per_update):
        self.biases = {k: v.clone() for k, v in weights.items() if k.endswith("expert_bias")}
        super().__init__(config, {k: v for k, v in weights.items() if k not in self.biases})
        self.per_update, self.done, self.seen = per_update, 0, []

    def losses(self, batch):
        if self.done % self.per_update == 0:
            self.seen.append(defaultdict(list))
            self.picked, self.served = defaultdict(int), defaultdict(int)
        self.side = 0
        main, ahead = super().losses(batch)
        self.done += 1
        if self.done % self.per_update == 0:
            for name, served in self.served.items():
                self.seen[-1][f"expert_load_layer_{name.split('.')[2]}"] = served
                if f"{name}.router.expert_bias" in self.biases:
                    step = self.config.moe_router_bias_update_rate * (served.mean() - served).sign()
                    self.biases[f"{name}.router.expert_bias"] += step
        return main, ahead + self.side

    def mlp(self, name, x):
        if f"{name}.router.weight" not in self.weights:
            return super().mlp(name, x)
        c = self.config
        logits = self.linear(f"{name}.router", x)
        gates = self.gates(name, logits.transpose(0, 1).flatten(0, 1))
        gates = gates.unflatten(0, (-1, len(x))).transpose(0, 1)
        self.served[name] += (gates != 0).sum((0, 1)).double()
        self.balance(name, logits)
        out = 0
        for e in range(c.num_experts):
            prefix = f"{name}.experts"
            own = {k: v[e] for k, v in self.weights.items() if k.startswith(prefix)}
            expert = PlainGPT(c, {})
            expert.weights = own
            out = out + gates[..., e, None] * expert.mlp(prefix, x)
        if c.moe_shared_expert_intermediate_size:
            out = out + super().mlp(f"{name}.shared_experts", x)
        return out

    def gates(self, name, logits):
        """[t, x]: each expert's weight for each token, which is 0 where it is not used."""
        c, k = self.config, self.config.moe_router_topk
        sigmoid = c.moe_router_score_function == "sigmoid"
        scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
        bias = self.biases.get(f"{name}.router.expert_bias")
        by_logits = bias is None and not sigmoid and not c.moe_router_pre_softmax
        ranking = logits if by_logits else scores if bias is None else scores + bias
        used = torch.zeros_like(scores)
        for token, merit in enumerate(ranking.tolist()):
            open_ = list(range(c.num_experts))
            if c.moe_router_num_groups:
                size, counted = (
                    c.num_experts // c.moe_router_num_groups,
                    k // c.moe_router_group_topk,
                )
                groups = [open_[at : at + size] for at in open_[::size]]
                groups.sort(key=lambda g, m=merit: -sum(sorted(m[e] for e in g)[-counted:]))
                open_ = [e for group in groups[: c.moe_router_group_topk] for e in group]
            used[token, sorted(open_, key=merit.__getitem__)[-k:]] = 1
        gates = scores * used
        if k > 1 if sigmoid else not c.moe_router_pre_softmax:
            gates = gates / gates.sum(-1, keepdim=True)
        if c.moe_expert_capacity_factor is not None:
            room = math.ceil(k * len(gates) / c.num_experts * c.moe_expert_capacity_factor)
            kept = used.clone()
            for e, column in enumerate(gates.t().tolist()):
                queue = [token for token, gate in enumerate(column) if gate]
                if c.moe_token_drop_policy == "probs":
                    queue.sort(key=column.__getitem__, reverse=True)
                kept[queue[room:], e] = 0
            gates = gates * kept
        return gates * c.moe_router_topk_scaling_factor

    def balance(self, name, logits):
        c = self.config
        scores = logits.sigmoid() if c.moe_router_score_function == "sigmoid" else logits.exp()
        scores = scores / scores.sum(-1, keepdim=True)
        picks = F.one_hot(scores.topk(c.moe_router_topk).indices, c.num_experts).sum(2).double()
        self.picked[name] += picks.sum((0, 1))

        def loss(scores, counts):
            return c.num_experts * scores.mean(0) @ (counts / counts.sum())

        each = [loss(s, p.sum(0)) for s, p in zip(scores, picks, strict=True)]
        losses = {
            "aux_loss": loss(scores.flatten(0, 1), picks.sum((0, 1))),
            "seq_aux_loss": sum(each) / len(each),
            "global_aux_loss": loss(scores.flatten(0, 1), self.picked[name]),
            "z_loss": logits.logsumexp(-1).square().mean(),
        }
        weights = dict(zip(c.moe_router_load_balancing_type, c.moe_aux_loss_coeff, strict=True))
        for kind, weight in (weights | {"z_loss": c.moe_z_loss_coeff}).items():
            if weight:
                self.side = self.side + weight * losses[kind]
                self.seen[-1][kind.replace("aux", "load_balancing")].append(losses[kind].item())
