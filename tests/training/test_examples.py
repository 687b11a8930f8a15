import re
import sys

import pytest

from ..support.machine import require_model
from ..support.processes import run


def test_the_demo_learns():
    output = run(sys.executable, "examples/train_gpt2.py", "--steps", "25", PATH="")
    first, last = re.search(r"loss (\S+) -> (\S+) .* DeepSpeedCPUAdam", output.stdout).groups()
    assert float(last) < float(first) - 2
    assert "25/25" in output.stderr


@pytest.mark.slow(group="examples")
def test_distilgpt2_follows_plain_torch():
    require_model("distilbert/distilgpt2")
    output = run(sys.executable, "examples/finetune_distilgpt2.py", "--steps", "8").stdout
    rows = re.findall(r"^ +\d+ +(\S+) +(\S+)$", output, re.MULTILINE)
    ours, plain = ([float(loss) for loss in column] for column in zip(*rows))
    assert len(ours) == 8
    assert max(abs(a - b) for a, b in zip(ours, plain)) < 1e-3
    assert ours[7] < ours[0] - 0.5  # The eighth batch is the first one again.


@pytest.mark.slow(group="examples")
def test_lora_is_resumed_exported_and_used_without_deepspeed(tmp_path):
    require_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    output = run(sys.executable, "examples/finetune_lora.py", tmp_path).stdout
    assert re.findall(r"Stopped after step (\d+)", output) == ["12", "24"]
    assert len(re.findall("'loss'", output)) == 12  # The second run did not start again.
    for answer in ("in one wheel, with no compiler.", "half the memory of bfloat16."):
        assert re.findall(rf"^(\w+): .*{answer}$", output, re.MULTILINE) == ["tuned"]
    assert (tmp_path / "adapter/adapter_model.safetensors").stat().st_size < 10e6


@pytest.mark.slow(group="examples")
def test_training_from_disk_learns_and_watches_its_memory(tmp_path):
    small = ("--layers", "4", "--width", "1024", "--folder", tmp_path)
    output = run(sys.executable, "examples/train_from_disk.py", *small).stdout
    losses = [float(each) for each in re.findall(r"loss (\S+),", output)]
    assert losses[3] < losses[0] - 0.5
    assert 50 <= int(re.search(r"optimizer state (\d+) MB", output)[1]) <= 55  # 12 bytes each
    refused = run(sys.executable, "examples/train_from_disk.py", *small, "--memory=9", check=False)
    assert (refused.returncode, "Raise --memory" in refused.stderr) == (1, True)
    assert not [*tmp_path.iterdir()]


@pytest.mark.slow(group="examples")
def test_compact_fine_tuning_learns_and_saves(tmp_path):
    require_model("distilbert/distilgpt2")
    command = (sys.executable, "examples/finetune_compact.py", "--steps")
    tuned, again = (
        [*map(float, re.findall(r"loss \w+: +(\S+)", run(*command, *options).stdout))]
        for options in (("12", "--output", tmp_path), ("0", "--model", tmp_path))
    )
    assert tuned[1] < tuned[0] - 0.05
    assert again[0] == pytest.approx(tuned[1], abs=0.002)
