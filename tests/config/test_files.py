"""A config file is read as it was meant, or refused with its name and the line."""

import base64
import json
import random

import pytest
from deepspeed import DeepSpeedConfig

from .reading import typed
from .test_values import PLAIN

pytestmark = pytest.mark.by_release


def from_file(folder, *lines):
    file = folder / "ds.json"
    file.write_text("\n".join(['{\n"train_batch_size": 4,', *lines]), encoding="utf-8")
    return DeepSpeedConfig(file)._param_dict


@pytest.mark.parametrize("seed", range(8))
def test_json_and_python_in_any_layout(tmp_path, seed):
    chance = random.Random(seed)
    text = repr(PLAIN) if seed % 2 else json.dumps(PLAIN)
    ends = [", ", ",\n", ",\r\n", ", # why\n", ", // why\n", ", /* why */ ", "\n"]
    text = "".join(part + chance.choice(ends) for part in text.split(", ")).rstrip(", ")
    text = text[: text.rindex("}") + 1].replace("}", chance.choice(["}", ",}", "\n}"]))
    (tmp_path / "ds.json").write_bytes(text.encode())
    for config in (str(tmp_path / "ds.json"), base64.urlsafe_b64encode(text.encode()).decode()):
        assert typed(DeepSpeedConfig(config)._param_dict) == typed(PLAIN)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("None,", None),
        ("[True, False]", [True, False]),
        ("(0.9, .99),", [0.9, 0.99]),
        ("1_000 # steps", 1000),
        ("Infinity,", float("inf")),
        ("plain words, as hjson allows", "plain words, as hjson allows"),
        (r"D:\temp", r"D:\temp"),
        ('"False,"', "False,"),
    ],
)
def test_values_without_quotes(tmp_path, text, meant):
    assert from_file(tmp_path, f'"mine": {text}', "}")["mine"] == meant


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('"bf16" {"enabled": true}', "line 3.*':'"),
        ('"bf16": {"enabled": true,,}', "line 3"),
        ('"bf16": {"enabled": true', "line 4.*} missing"),
        ('"gradient_clipping": 1 "steps_per_print": 2', "line 3.*comma"),
        ('"gradient_clipping": 0,5', "line 3"),
        ('"optimizer": {"type": AdamW}', "line 3.*key type.*quotes"),
        (r'"zero_optimization": {"offload_param": {"nvme_path": "D:\swap"}}', "nvme_path.*twice"),
        (r'"csv_monitor": {"output_path": "C:\\logs\"}', "line 3.*output_path.*twice"),
        (r'"csv_monitor": {"enabled": true, "output_path": "D:\runs"}', "output_path.*twice"),
        ('"gradient_predivide_factor": NaN,', "gradient_predivide_factor is nan"),
        ("}", "line 4.*before or after"),
        ("/* the rest", "line 4.*not closed"),
        ('"train_batch_size": 8', "Duplicate.*train_batch_size"),
    ],
)
def test_an_error_names_the_file_and_the_place(tmp_path, line, problem):
    with pytest.raises(ValueError, match=rf"ds\.json.*{problem}"):
        from_file(tmp_path, line, "}")


def test_an_empty_file(tmp_path):
    (tmp_path / "ds.json").touch()
    with pytest.raises(ValueError, match=r"ds\.json, line 1"):
        DeepSpeedConfig(tmp_path / "ds.json")


def test_a_file_in_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    from_file(tmp_path, "}")
    assert DeepSpeedConfig("~/ds.json").train_batch_size == 4


@pytest.mark.parametrize("name", ["ds_confg.json", "conf", "configs/zero", ""])
def test_a_missing_file(name):
    with pytest.raises(ValueError, match=f"'{name}' is neither a file that exists nor base64"):
        DeepSpeedConfig(name)
