"""A layout changes speed, not results."""

import pytest

from tests import jobs
from tests.layouts import assert_matches, one_process, run_layouts

CHECKED = "--eval-iters 1 --check-weight-hash-across-dp-replicas-interval 5"
PACKED = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
MLA = """
    --multi-latent-attention --q-lora-rank 12 --kv-lora-rank 10 --qk-head-dim 6 --v-head-dim 4
    --qk-pos-emb-head-dim 4 --qk-layernorm --rotary-scaling-factor 4 --mscale-all-dim 1
    --position-embedding-type rope
"""
MODELS = {
    "gpt": "",
    "llama": jobs.LLAMA,
    "qwen": f"{jobs.LLAMA} --qk-layernorm --add-qkv-bias --num-query-groups 1 --window-size 5,0",
    "packed": PACKED,
    "per-token": f"{jobs.LLAMA} {PACKED} --calculate-per-token-loss",
    "deep": "--num-layers 9 --global-batch-size 5 --micro-batch-size 1",
    "sgd": "--optimizer sgd --lr 0.1 --decoupled-lr 0.05",
    "latent": f"{MLA} --mtp-num-layers 2 --untie-embeddings-and-output-weights --eod-mask-loss",
    "ahead": "--mtp-num-layers 1",
    "bf16": f"{jobs.LLAMA} --bf16",
    "fp16": "--fp16 --initial-loss-scale 256",
}
TOLERANCES = {"bf16": 5e-2, "fp16": 1e-2}

# By world size. Ranks that a layout leaves over are data-parallel.
CASES = {
    2: [
        ("gpt", ""),
        ("gpt", "tp2"),
        ("gpt", "tp2 sp"),
        ("gpt", "pp2"),
        ("gpt", "pp2 vp2"),
        ("gpt", "pp2 zb"),
        ("gpt", "cp2"),
        ("gpt", "zero"),
        ("gpt", "fsdp"),
        ("gpt", "offload"),
        ("llama", ""),
        ("llama", "tp2 overlap"),
        ("llama", "tp2 --tp-comm-overlap"),
        ("llama", "prefetch"),
        ("llama", "pp2 --pipeline-model-parallel-layout E|t*3|t|L"),
        ("packed", ""),
        ("packed", "cp2 selective"),
        ("per-token", "cp2"),
        ("deep", "pp2 vp3 zb"),
        ("sgd", "zero offload"),
        ("latent", "tp2"),
        ("bf16", "zero --grad-reduce-in-bf16"),
        ("bf16", "fsdp"),
    ],
    3: [
        ("deep", "pp3 vp2"),
        ("deep", "pp3 zb --decoder-first-pipeline-num-layers 0"),
    ],
    4: [
        ("gpt", "tp4 overlap"),
        ("gpt", "tp2 pp2 zb sp"),
        ("gpt", "pp2 prefetch --use-tp-pp-dp-mapping"),
        ("gpt", "pp2 vp2 fsdp"),
        ("gpt", "tp2 sp fsdp full"),
        ("llama", "tp4"),
        ("llama", "cp4 zero"),
        ("llama", "cp2 fsdp offload"),
        ("qwen", "tp2 cp2"),
        ("qwen", "tp4 sp"),
        ("packed", "pp2 cp2 full"),
        ("per-token", "tp2 sp zero"),
        ("deep", "pp4 --account-for-embedding-in-pipeline-split"),
        ("deep", "pp4 vp2 zb full --recompute-num-layers 2"),
        ("latent", "tp2 sp pp2"),
        ("latent", "cp2 fsdp"),
        ("ahead", "pp2 zb zero"),
        ("fp16", "tp2 pp2"),
    ],
    8: [
        ("gpt", "tp2 pp2 cp2 overlap vp2 zb zero"),
        ("llama", "tp2 pp2 overlap prefetch selective"),
        ("packed", "tp2 cp2 sp fsdp"),
        ("per-token", "pp2 cp2 vp2 prefetch offload"),
        ("bf16", "tp2 pp2 sp prefetch"),
    ],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return jobs.short_documents(tmp_path_factory.mktemp("corpus"))


@pytest.mark.parametrize("world", CASES)
def test_layouts_match_one_process(world, data):
    def model(name, layout):
        layers = 4 if "vp" in layout or "layout" in layout else 2
        return f"{data} {CHECKED} --num-layers {layers} --global-batch-size 8 {MODELS[name]}"

    cases = [(model(name, layout), layout) for name, layout in CASES[world]]
    results = run_layouts(world, cases)
    for (name, layout), case in zip(CASES[world], cases, strict=True):
        tolerance = TOLERANCES.get(name, 1e-4)
        assert_matches(results[case], one_process(case[0]), tolerance, f"{name} [{layout}]:")
