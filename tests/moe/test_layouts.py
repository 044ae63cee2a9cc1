"""An expert layout changes speed, not results."""

import pytest

from tests import jobs
from tests.layouts import assert_matches, one_process, run_layouts

COMMON = """
    --num-layers 2 --global-batch-size 8 --num-experts 4 --moe-ffn-hidden-size 12 --eval-iters 1
    --check-weight-hash-across-dp-replicas-interval 5 --adam-eps 1e-5
"""
MODELS = {
    # Biases in the experts, and a width that is no multiple of 16 bytes once it is cut.
    "gpt": "--moe-aux-loss-coeff 0.05 --moe-z-loss-coeff 0.01",
    "mixtral": f"{jobs.LLAMA} --moe-aux-loss-coeff 0.05",
    "deepseek": f"""{jobs.LLAMA} --num-experts 8 --moe-layer-freq [0,1] --mtp-num-layers 1
        --moe-shared-expert-intermediate-size 8 --moe-router-score-function sigmoid
        --moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk 3
        --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.02
        --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.05""",
    "muon": "--optimizer muon --muon-nesterov --muon-extra-scale-factor 0.2",
    "gated muon": f"{jobs.LLAMA} --optimizer dist_muon --muon-extra-scale-factor 0.2",
    # Every expert is picked, since rounding would change some picks otherwise.
    "bf16": f"""{jobs.LLAMA} --bf16 --moe-router-topk 4 --optimizer muon
        --muon-extra-scale-factor 0.2""",
    "deep": "--num-layers 4 --moe-layer-freq [0,1,0,1] --moe-aux-loss-coeff 0.05",
}

# By world size. Ranks that a layout leaves over are data-parallel.
CASES = {
    2: [
        ("gpt", ""),
        ("gpt", "ep2"),
        ("gpt", "tp2 sp"),
        ("gpt", "etp2 selective"),
        ("gpt", "tp2 sp etp1 fsdp"),
        ("mixtral", "cp2 ep2 full"),
        ("mixtral", "ep2 fsdp"),
        ("deepseek", "pp2 zb"),
        ("deepseek", "tp2 sp etp1 ep2 full"),
        ("muon", "ep2"),
        ("muon", "zero offload"),
        ("gated muon", "fsdp"),
        ("bf16", "ep2 fsdp"),
    ],
    4: [
        ("gpt", "ep4 zero"),
        ("gpt", "tp2 overlap ep2 selective"),
        ("mixtral", "ep2 pp2 zb prefetch"),
        ("deepseek", "ep2 cp2 fsdp selective"),
        ("deep", "ep2 pp2 vp2"),
        ("muon", "tp2 sp zero"),
        ("gated muon", "tp4 sp etp2 fsdp"),
    ],
    8: [("mixtral", "tp2 sp cp2 pp2 ep2 etp1 zero")],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return jobs.short_documents(tmp_path_factory.mktemp("corpus"))


@pytest.mark.parametrize("world", CASES)
def test_layouts_match_one_process(world, data):
    cases = [(f"{data} {COMMON} {MODELS[name]}", layout) for name, layout in CASES[world]]
    results = run_layouts(world, cases)
    for (name, layout), case in zip(CASES[world], cases, strict=True):
        records, expected, what = results[case], one_process(case[0]), f"{name} [{layout}]:"
        assert len(expected.losses) == 5
        rough = name == "bf16"
        assert_matches(records, expected, 5e-2 if rough else 1e-4, what)
        for part in ("weights", "optimizer"):
            ours, theirs = jobs.whole(records, part), jobs.whole([expected], part)
            jobs.assert_close(ours, theirs, 0.1 if rough else 2e-3, what)
