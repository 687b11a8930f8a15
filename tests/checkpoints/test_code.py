"""Loading takes data and DeepSpeed's own classes, and runs nothing else unless it is allowed."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import io
import os
import pathlib
import pickle
import random
import shutil
import sys
import tarfile
import zipfile

import numpy
import pytest
import torch
from _deepwheel.compat.checkpoints import reading

from ..features.networks import on_ranks
from ..support import installs
from ..support.processes import run
from . import runs
from .runs import OLD

TRUST = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
FORMATS = pytest.mark.parametrize("is_zip", [True, False])


class MakesFolder:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.makedirs, (self.folder, 0o777, True)


@dataclasses.dataclass
class Settings:
    rate: float

    class Mode(enum.Enum):
        FAST = 1


def ordinary_data():
    tagged = torch.ones(2)
    tagged.note = "an attribute"
    return [
        *(
            {1, 2},
            frozenset("a"),
            b"\xff\x00",
            b"",
            bytearray(b"a"),
            1j,
            range(3),
            slice(1, 2),
            2**80,
        ),
        *(
            collections.Counter("aab"),
            collections.defaultdict(list, a=[1]),
            collections.deque([1], 5),
        ),
        *(argparse.Namespace(out=pathlib.Path("a/b")), pathlib.PureWindowsPath("c:/a")),
        datetime.datetime(2024, 1, 2, tzinfo=datetime.timezone.utc),
        *(decimal.Decimal("1.5"), random.Random(0).getstate(), torch.__version__),
        *(numpy.random.RandomState(0).get_state(), numpy.random.default_rng(0).bit_generator.state),
        *(numpy.float32(2), numpy.int64(3), numpy.bool_(1), numpy.str_("ab"), numpy.array(["a"])),
        *(numpy.asfortranarray(numpy.arange(6.0).reshape(2, 3)), numpy.dtype(">i2")),
        *(torch.bfloat16, torch.device("cpu"), torch.Size([1]), torch.nn.Parameter(torch.ones(1))),
        *(tagged, torch.eye(2).to_sparse()),
    ]


def saved(state, folder, is_zip=True):
    torch.save(state, folder / "file.pt", _use_new_zipfile_serialization=is_zip)
    return folder / "file.pt"


@FORMATS
@pytest.mark.by_release
def test_ordinary_data_loads(tmp_path, is_zip):
    data = [*ordinary_data(), *[torch.zeros(1).to(torch.float8_e4m3fn)] * is_zip]
    loaded = reading.load(saved(data, tmp_path, is_zip))
    assert [(type(x), repr(x)) for x in loaded] == [(type(x), repr(x)) for x in data]


@FORMATS
def test_a_function_is_not_run(tmp_path, is_zip, monkeypatch):
    path = saved([MakesFolder(ran := tmp_path / "ran")], tmp_path, is_zip)
    with pytest.raises(pickle.UnpicklingError, match=r"file\.pt .* holds os\.makedirs"):
        reading.load(path, weights_only=False)
    assert not ran.exists()
    monkeypatch.setenv(TRUST, "True")
    reading.load(path)
    assert ran.exists()


@pytest.mark.parametrize(
    "value", [Settings(0.5), numpy.array([None, "a"])], ids=["class", "objects"]
)
def test_the_line_in_the_error_allows_the_file(tmp_path, value):
    path, before = saved({"value": value}, tmp_path), torch.serialization.get_safe_globals()
    with pytest.raises(pickle.UnpicklingError) as refusal:
        reading.load(path)
    try:
        names = {"torch": torch, "numpy": numpy, "tests": sys.modules["tests"]}
        exec(str(refusal.value).splitlines()[-1].strip(), names)
        assert repr(reading.load(path)["value"]) == repr(value)
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


def test_a_nested_enum_can_be_allowed(tmp_path):
    path = saved(Settings.Mode.FAST, tmp_path)
    with torch.serialization.safe_globals([Settings, Settings.Mode]):
        assert reading.load(path) is Settings.Mode.FAST


def with_pickle(folder, program, **more):
    with zipfile.ZipFile(path := folder / "file.pt", "w") as archive:
        for name, data in {"data.pkl": b"\x80\x02" + program, "version": "3", **more}.items():
            archive.writestr(f"file/{name}", data)
    return path


def text(value):
    return b"X" + len(value).to_bytes(4, "little") + value.encode()


@pytest.mark.parametrize(
    "program",
    [
        b"cargparse\nNamespace\nN}" + text("changed") + b"K\x01s\x86b.",
        b"c__builtin__\ngetattr\ncargparse\nNamespace\n" + text("__init__") + b"\x86R.",
        b"cnumpy\nndarray\nK\x01\x85" + text("O") + b"\x86R.",
        text("os") + text("getcwd") + b"\x93)R.",
        b"cdeepspeed.runtime.fp16.loss_scaler\ntorch.load\n.",
        b"cdeepspeed.io.fast_file_writer\nFastFileWriter\n)\x81.",
    ],
    ids=["a class's attribute", "getattr", "pointers", "a name on the stack", "dots", "a writer"],
)
def test_the_allowed_names_lead_to_no_others(tmp_path, program):
    with pytest.raises((pickle.UnpicklingError, TypeError), match=r"not loaded|not callable"):
        reading.load(with_pickle(tmp_path, program))
    assert not hasattr(argparse.Namespace, "changed")


def test_the_formats_that_torch_would_run_or_unpack_are_refused(tmp_path):
    with pytest.raises(pickle.UnpicklingError, match=f"(?s)TorchScript.*{TRUST}"):
        reading.load(with_pickle(tmp_path, b"N.", **{"constants.pkl": b""}))
    with tarfile.open(
        path := tmp_path / "tar.pt", "w", format=tarfile.GNU_FORMAT, encoding="latin-1"
    ) as tar:
        tar.addfile(tarfile.TarInfo("\x80"), io.BytesIO())
    with pytest.raises(pickle.UnpicklingError, match="tar archive"):
        reading.load(path)


def plant(path, ran):
    torch.save({**torch.load(path, weights_only=False), "note": MakesFolder(ran)}, path)


def every_reader(folder):
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    engine, ran, clean = runs.train(runs.engine_for(), OLD), folder / "ran", folder / "clean"
    runs.save(engine, clean, client_state={"data": ordinary_data()})
    assert len(engine.load_checkpoint(str(clean))[1]["data"]) == len(ordinary_data())
    runs.train(engine, 1)
    for kind in ("optim", "model"):
        shutil.copytree(clean, bad := folder / kind)
        [path] = bad.glob(f"last/*{kind}_states.pt")
        plant(path, ran)
        refused = pytest.raises(pickle.UnpicklingError, match=f"{path.name} .* os.makedirs")
        with refused:
            engine.load_checkpoint(str(bad))
        with refused:
            get_fp32_state_dict_from_zero_checkpoint(str(bad))
    runs.train(engine, 1)  # No weight has changed.
    with pytest.raises(pickle.UnpicklingError, match=r"os.makedirs"):
        deepspeed.init_inference(runs.model(0, runs.NARROW))._load_checkpoint(str(bad / "last"))
    assert not ran.exists()


@pytest.mark.by_release
def test_no_reader_runs_code(tmp_path):
    on_ranks(1, every_reader, tmp_path)


def plant_in_a_checkpoint(folder):
    runs.save(runs.train(runs.engine_for(), 1), folder / "saved")
    plant(folder / "saved/last/mp_rank_00_model_states.pt", folder / "ran")


@pytest.mark.slow(group="checkpoints")
@pytest.mark.parametrize("version", [installs.NEWEST, "0.17.5", "0.14.0"])
def test_no_script_runs_code(tmp_path, version):
    site, folder = installs.our_wheel(version), tmp_path / "saved"
    on_ranks(1, plant_in_a_checkpoint, tmp_path, path=site)
    folders = ("--input_folder", folder / "last", "--output_folder", tmp_path / "out")
    for command in (
        (folder / "zero_to_fp32.py", folder, tmp_path / "out"),
        ("-m", "deepspeed.utils.zero_to_fp32", folder, tmp_path / "out"),
        (site / "deepspeed/checkpoint/ds_to_universal.py", *folders),
        ("-m", "deepspeed.checkpoint.ds_to_universal", *folders),
    ):
        result = run(sys.executable, *command, check=False, PYTHONPATH=site)
        assert "holds os.makedirs" in result.stderr
        assert not (tmp_path / "ran").exists()


def lightnings_state(folder):
    """Lightning's strategy needs a GPU, so this passes the state on as that strategy does."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, options, width=runs.NARROW):
            super().__init__()
            self.save_hyperparameters()
            self.layers = runs.model(0, width)

        def training_step(self, batch):
            self.log("loss", loss := runs.loss_of(self.layers))
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["own"] = self.hparams

    calls = lightning.pytorch.callbacks
    callbacks = [
        calls.ModelCheckpoint(folder, monitor="loss"),
        calls.EarlyStopping("loss"),
        calls.Timer(),
    ]
    trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, logger=False, accelerator="cpu")
    trainer.fit(Module(argparse.Namespace(data=folder)), torch.utils.data.DataLoader(range(2)))
    state = trainer._checkpoint_connector.dump_checkpoint()
    state = {k: v for k, v in state.items() if k not in ("state_dict", "optimizer_states")}
    engine = runs.engine_for()
    engine.save_checkpoint(folder / "last.ckpt", client_state=state, tag="checkpoint")
    _, loaded = engine.load_checkpoint(folder / "last.ckpt", load_lr_scheduler_states=False)
    assert {"loops", "callbacks", "hyper_parameters", "lr_schedulers"} < state.keys()
    assert {name: repr(loaded[name]) for name in state} == {k: repr(v) for k, v in state.items()}


@pytest.mark.slow(group="checkpoints")
def test_lightnings_state_loads(tmp_path):
    on_ranks(1, lightnings_state, tmp_path, path=installs.packages("lightning", "lightning==2.6.6"))
