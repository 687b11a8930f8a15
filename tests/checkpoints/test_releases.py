"""Checkpoints on other releases than the installed one."""

import sys

import pytest

from ..features.networks import on_ranks
from ..support import installs
from ..support.machine import linux_only
from ..support.processes import run
from ..support.releases import is_release
from . import accidents, outputs, runs
from .accidents import Case
from .runs import OLD
from .test_universal import move

SLOW = pytest.mark.slow(group="checkpoints")


def on_a_release(folder):
    writers = ("default", "fast", "decoupled") if is_release(">=0.17.1") else ("default",)
    for stage, writer in enumerate(writers, start=1):
        accidents.fill_the_disk(folder / writer, Case(writer, stage, "shared"))
    accidents.copy_at_each_operation(folder / "copies", Case("default", 3, "shared"))
    outputs.export_through_accidents(folder / "export")
    if is_release(">=0.12.5"):  # Before that, the converter reads only Megatron's checkpoints.
        outputs.convert_through_accidents(folder / "convert")


@linux_only
@SLOW
@pytest.mark.parametrize("version", installs.VERSIONS)
def test_saves_are_atomic_on_each_release(tmp_path, version):
    on_ranks(1, on_a_release, tmp_path, path=installs.our_wheel(version))


LAST_SAVE = """
import sys, time
from tests.checkpoints import runs
engine = runs.train(runs.engine_for("decoupled"), runs.OLD)
real = engine.checkpoint_engine.save
engine.checkpoint_engine.save = lambda *args: (time.sleep(0.5), real(*args))
engine.save_checkpoint(sys.argv[1])
"""


def resume_from(folder):
    assert runs.resume(runs.engine_for(seed=1), folder / "saved") == OLD


@pytest.mark.parametrize(
    "version",
    [installs.NEWEST, pytest.param("0.17.1", marks=SLOW)],
)
def test_a_decoupled_save_is_finished_at_exit(tmp_path, version):
    run(sys.executable, "-c", LAST_SAVE, tmp_path / "saved", PYTHONPATH=installs.our_wheel(version))
    on_ranks(1, resume_from, tmp_path)


@SLOW
@pytest.mark.parametrize("version", [installs.NEWEST, "0.20.3", "0.18.9", "0.17.5", "0.14.5"])
def test_a_universal_checkpoint_of_one_rank_goes_on_as_two(tmp_path, version):
    move(tmp_path, 1, 2, path=installs.our_wheel(version))


@SLOW
@pytest.mark.parametrize("version", [installs.NEWEST, "0.16.9", "0.13.1"])
def test_the_commands_replace_their_output_whole(tmp_path, version):
    on_ranks(1, outputs.fail_by_command, tmp_path, path=installs.our_wheel(version))
