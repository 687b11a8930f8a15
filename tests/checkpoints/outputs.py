"""Brings accidents upon zero_to_fp32 and ds_to_universal while they replace an earlier output."""

import contextlib
import errno
import functools
import gc
import itertools
import json
import os
import sys
from pathlib import Path

import pytest

from ..features.export_runs import read_output
from ..parts.universal import convert
from ..support.processes import run
from ..support.releases import is_release
from . import runs
from .operations import Fault, contents, names_in, watched, write_out
from .runs import NARROW, NEW, OLD

FILE = "pytorch_model.bin"
SHARDS = {"max_shard_size": 700}


def save_both(folder):
    """Saves the tags "old" and "new"."""
    engine = runs.engine_for()
    extra = {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}}
    runs.save(runs.train(engine, OLD), folder, "old", client_state=extra)
    runs.save(runs.train(engine, NEW - OLD), folder, "new", client_state=extra)


def _no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def write_half(value, file):
    """Stands in for torch.save on a disk that fills."""
    Path(file).write_bytes(b"PK") if isinstance(file, str) else file.write(b"PK")
    _no_space()


def _output_of(folder):
    return folder / "out" if is_release(">=0.15.3") else folder / "out" / FILE


def export(folder, tag, **options):
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    convert_zero_checkpoint_to_fp32_state_dict(
        str(folder), str(_output_of(folder)), tag=tag, **options
    )


def _step_of(weights):
    (plain := runs.model(1, NARROW)).load_state_dict(weights)
    loss = pytest.approx(runs.loss_of(plain).item(), rel=2e-4)
    return runs.reference(NARROW).index(loss)


def exported_step(out):
    """Returns the step at which plain torch has the loss of the exported weights."""
    return _step_of(read_output(out))


def _is_complete(out):
    for index in out.glob("*.index.json"):
        shards = json.loads(index.read_bytes())["weight_map"].values()
        return all((out / name).exists() for name in shards)
    return (out / FILE).exists()


def _pictures(folder, work):
    """Returns each state that the files pass through, which is what a kill would leave."""
    found = {}

    def keep(*_):
        picture = contents(folder)
        found[frozenset(picture.items())] = picture

    with watched(keep):
        work()
    keep()
    return found.values()


def _restore(folder, picture):
    runs.remove(folder)
    write_out(picture, folder)


def _replace_an_export(folder, earlier, later):
    export(folder, "old", **earlier)
    gc.freeze()  # The exporter collects garbage after each shard.
    (notes := (out := folder / "out") / "config.json").write_text("{}")
    before, steps = contents(out), set()
    again = functools.partial(export, folder, "new", **later)
    for at in itertools.count():
        _restore(out, before)
        with watched(fault := Fault(at, _no_space)), contextlib.suppress(OSError):
            again()
        steps.add(exported_step(out))
        if not fault.has_struck:
            break
    assert steps == {OLD, NEW}

    _restore(out, before)
    for picture in _pictures(out, again):
        _restore(out, picture)
        if _is_complete(out) or not (earlier or later):  # One file is never missing.
            assert exported_step(out) in steps
        again()
        assert exported_step(out) == NEW
        assert (out / FILE).exists() != bool(later)
        assert notes.exists()
        assert not runs.hidden_in(out)


def export_through_accidents(folder):
    save_both(folder)
    _replace_an_export(folder, {}, {})
    if is_release(">=0.15.3"):
        for earlier, later in ((SHARDS, SHARDS), ({}, SHARDS), (SHARDS, {})):
            _replace_an_export(folder, earlier, later)
    with pytest.raises(FileNotFoundError, match="nwe"):
        export(folder, "nwe")
    assert exported_step(folder / "out") == NEW


def _resume(folder):
    return runs.resume(runs.engine_for(seed=1, checkpoint={"load_universal": True}), folder)


def convert_through_accidents(folder):
    save_both(folder)
    convert(folder, "old", (out := folder / "out") / "universal")
    (notes := out / "universal" / "notes.txt").write_text("the app's")
    loader, steps = runs.engine_for(seed=1, checkpoint={"load_universal": True}), set()
    *pictures, _ = _pictures(out, lambda: convert(folder, "new", out / "universal"))
    for picture in pictures:
        _restore(out, picture)
        steps.add(runs.resume(loader, out))
    assert steps == {OLD, NEW}

    _restore(out, pictures[len(pictures) // 3])
    convert(folder, "new", f"{out / 'universal'}{os.sep}")  # as a shell completes the name
    assert _resume(out) == NEW
    assert notes.exists()
    assert not runs.hidden_in(out)


def convert_in_place(folder):
    save_both(folder)
    before = set(names_in(folder / "old"))
    convert(folder, "old", folder / "old")
    assert set(names_in(folder / "old")) == {*before, "zero"}
    assert _resume(folder) == runs.resume(runs.engine_for(seed=1), folder, "old") == OLD

    (folder / "new").rename(folder / "zero")
    with pytest.raises(ValueError, match=r"is inside .*zero.*another output folder"):
        convert(folder, "zero", folder)
    assert runs.resume(runs.engine_for(seed=1), folder, "zero") == NEW


def fail_by_command(folder):
    """Runs each command over an earlier output, while large files cannot be written."""
    import resource

    import deepspeed

    def both(tag):
        site = Path(deepspeed.__file__).parents[1]
        converter = ["-m", "deepspeed.checkpoint.ds_to_universal"]
        for command in (
            [folder / "zero_to_fp32.py", folder, _output_of(folder), "--tag", tag],
            [*converter, "--input_folder", folder / tag, "--output_folder", folder / "universal"],
        ):
            yield functools.partial(run, sys.executable, "-B", *command, PYTHONPATH=site)

    save_both(folder)
    for command in both("old"):
        command()
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2500, usual[1]))
    try:
        for command in both("new"):
            with pytest.raises(AssertionError, match=r"Could not save .*File too large"):
                command()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert exported_step(folder / "out") == _resume(folder) == OLD
