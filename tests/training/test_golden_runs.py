"""Megatron-LM's own runs, retraced from their initial weights."""

import json
import re
import shlex

import pytest

from tests import jobs
from tests.shared_data import GOLDEN, needs_golden


def golden_command(name, folder):
    words = shlex.split((GOLDEN / "runs" / name / "run.args").read_text(), comments=True)
    return [
        *words,
        *("--data-path", str(GOLDEN / "tiny_text_document"), "--save", str(folder)),
        *("--pretrained-checkpoint", str(GOLDEN / "runs" / name / "init.safetensors")),
        *("--device", "cpu", "--log-num-zeros-in-grad"),
    ]


def skeleton(line):
    """A log line with its digits and its time taken out."""
    line = re.sub(r"^ \[.*?\]", "", line)
    return re.sub(r"\d", "0", re.sub(r"(\(ms\)|zeros): [\d.]+", r"\1", line))


@needs_golden
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_retraces_the_run_and_its_log(name, tmp_path, capsys):
    record = jobs.run(golden_command(name, tmp_path))
    steps = json.loads((GOLDEN / "runs" / name / "steps.json").read_text())
    assert record.losses == pytest.approx([step["lm_loss"] for step in steps], abs=1e-4)
    assert record.grad_norms == pytest.approx([step["grad_norm"] for step in steps], abs=1e-4)

    def logged(text):
        return [line for line in text.splitlines() if re.search(r"\] iteration|loss at iter", line)]

    ours = logged(capsys.readouterr().out)
    theirs = logged((GOLDEN / "runs" / name / "log.txt").read_text())
    assert list(map(skeleton, ours)) == list(map(skeleton, theirs))
    expected = [float(value) for value in re.findall(r"lm loss value: (\S+)", "".join(theirs))]
    assert [e.metrics["lm loss"] for e in record.evaluations] == pytest.approx(expected, abs=1e-4)
