import os
import subprocess

import pytest

from megatron.config import parse_config
from tests.shared_data import ROOT


@pytest.mark.parametrize(("script", "launcher"), [("slurm", "srun"), ("multi_node", "torchrun")])
def test_the_launch_scripts_pass_valid_flags(script, launcher, tmp_path):
    stub = tmp_path / launcher
    stub.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    stub.chmod(0o755)
    variables = {"NNODES": "2", "NODE_RANK": "0", "MASTER_ADDR": "localhost"}
    variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    command = [ROOT / f"examples/{script}.sh", "data", "t.model", "my runs", "--seed", "7"]
    words = subprocess.check_output(command, env=variables, text=True, timeout=60).splitlines()
    config = parse_config(words[words.index("pretrain_gpt.py") + 1 :], 16)
    assert (config.training.seed, config.checkpoint.load) == (7, "my runs")
