"""The README's commands run, and the docs name only flags, files and pages that exist."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megatron.cli.main import COMMANDS, main
from tests.shared_data import ROOT
from tests.test_public_surface import command_flags, training_flags

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def blocks(page):
    return re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_the_readme_goes_from_text_to_a_model_that_transformers_runs(tmp_path):
    transformers = pytest.importorskip("transformers")
    (tmp_path / "corpus").mkdir()
    for source in sorted((ROOT / "megatron").rglob("*.py")):
        name = "-".join(source.relative_to(ROOT).parts)
        (tmp_path / "corpus" / f"{name}.txt").write_text(source.read_text())
    (tmp_path / "pretrain_gpt.py").symlink_to(ROOT / "pretrain_gpt.py")
    script = blocks(PAGES[0])[1]
    for written, shorter in {"8000": "500", "--train-iters 200": "--train-iters 10"}.items():
        assert written in script
        script = script.replace(written, shorter)
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env=os.environ | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    records = map(json.loads, (tmp_path / "runs/a/metrics.jsonl").read_text().splitlines())
    first, last = (record["loss"] for record in records if "loss" in record)
    assert last < first and "<svg" in (tmp_path / "runs/a/report.html").read_text()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "runs/a-hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "runs/a-hf")
    ids = torch.tensor([tokenizer.encode((ROOT / "megatron/model/gpt.py").read_text())[:128]])
    assert model(ids, labels=ids).loss < first - 0.3


def test_commands_use_flags_that_exist():
    known = {command: command_flags(command) for command in COMMANDS}
    checked = 0
    for page in PAGES:
        lines = "\n".join(blocks(page)).replace("\\\n", " ").splitlines()
        for line in lines + re.findall(r"`(megatron [^`]+)`", page.read_text()):
            if found := re.search(r"(?:^|-m )megatron ([a-z-]+)(.*)|pretrain_gpt\.py( .*)", line):
                command = found[1] or "pretrain"
                flags = set(
                    re.findall(r"(?<= )--[\w-]+", (found[2] or found[3] or "").split("#")[0])
                )
                trains = command in ("pretrain", "plan", "inspect-data", "kernels")
                allowed = known[command] | (training_flags() if trains else set())
                assert flags <= allowed, f"{page.name}: {line}"
                checked += 1
    assert checked > 30


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    for path in re.findall(r"(?<![\w/])(?:benchmarks|examples|tests|tools)/[\w/]+\.\w+", text):
        assert (ROOT / path).exists(), path


EXAMPLES = {
    "gpt2_124m": 124e6,
    "gpt3_345m": 356e6,
    "gpt3_175b": 174.6e9,
    "llama2_7b": 6.74e9,
    "llama3_8b": 8.03e9,
    "llama3_70b": 70.6e9,
    "mixtral_8x7b": 46.7e9,
    "continue_from_hf": 124e6,
}


@pytest.mark.parametrize(("name", "parameters"), EXAMPLES.items())
def test_each_example_plans_at_its_real_size(name, parameters, tmp_path, capsys, monkeypatch):
    """A stand-in for `python` hands the script's flags to this process."""
    (tmp_path / "python").write_text('#!/usr/bin/env bash\nshift; printf "%q " "$@"')
    (tmp_path / "python").chmod(0o755)
    if name == "continue_from_hf":
        transformers = pytest.importorskip("transformers")
        transformers.GPT2LMHeadModel(transformers.GPT2Config()).half().save_pretrained(
            tmp_path / "m"
        )
    vocabulary = {"llama2": 32000, "llama3": 128256, "mixtral": 32000}.get(
        name.split("_")[0], 50257
    )
    words = subprocess.check_output(
        [
            "bash",
            ROOT / "examples" / "models" / f"{name}.sh",
            "--dry-run",
            "--vocab-size",
            str(vocabulary),
        ],
        env={
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "MODEL": "m",
            "TOKENIZER": "absent/folder/",
        },
        text=True,
        timeout=60,
    )
    monkeypatch.chdir(tmp_path)
    main(["pretrain", *shlex.split(words)])
    plan = capsys.readouterr()
    counted = int(re.search(r"([\d,]+) parameters", plan.out)[1].replace(",", ""))
    assert counted == pytest.approx(parameters, rel=0.01)
    assert "memory" not in plan.err, "the example must fit the GPUs that it names"
