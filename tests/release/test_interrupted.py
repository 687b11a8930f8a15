"""A signal to `deepwheel install` leaves a whole DeepSpeed."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tools import wheels
from tools.targets import find_target

from ..support.installs import OLDEST
from ..support.machine import linux_only
from ..support.processes import run
from .environments import UV, another_deepspeed, lend_torch

pytestmark = [linux_only, pytest.mark.slow(group="packaging")]


@pytest.fixture
def environment(tmp_path):
    """It has the tool, pip, and another DeepSpeed, whose one file is stale.py."""
    run(UV, "venv", "--python", sys.executable, folder := tmp_path / "env")
    sources = wheels.runtime_wheel(find_target()), another_deepspeed(tmp_path, "0.1")
    run(UV, "pip", "install", "--python", folder, *sources, "pip", "nvidia-ml-py")
    lend_torch(folder)
    return folder


def interrupt(environment, number, is_time, path=""):
    """Signals the command's process group, as a terminal does. Returns its status and stderr."""
    (scratch := environment.with_name("scratch")).mkdir()
    command = subprocess.Popen(
        [environment / "bin/deepwheel", "install", OLDEST, "--sdist", wheels.sdist(OLDEST)],
        env={**os.environ, "PATH": path, "TMPDIR": str(scratch), "UV_OFFLINE": "1"},
        cwd=scratch,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    while not is_time(scratch):
        assert command.poll() is None, command.stderr.read()
        time.sleep(0.001)
    for _ in range(3):  # People press it again.
        os.killpg(command.pid, number)
        time.sleep(0.002)
    _, errors = command.communicate()
    assert "Traceback" not in errors
    assert not list(scratch.glob("deepwheel-*"))
    return command.returncode, errors


@pytest.mark.parametrize(
    ("installer", "number"),
    [("pip", "SIGINT"), ("pip", "SIGHUP"), ("uv", "SIGINT"), ("uv", "SIGTERM")],
)
def test_an_install_that_has_begun_is_finished(environment, installer, number):
    [stale] = environment.glob("lib/*/site-packages/deepspeed/stale.py")
    path, number = str(UV.parent) if installer == "uv" else "", getattr(signal, number)
    status, errors = interrupt(environment, number, lambda _: not stale.exists(), path)
    assert status == 128 + number
    assert "Stopped after installing" in errors
    [record] = stale.parents[1].glob("deepspeed-*/RECORD")
    names = [line.partition(",")[0] for line in record.read_text().splitlines()]
    assert len(names) > 300
    assert all((stale.parents[1] / name).exists() for name in names)


def test_before_that_nothing_changes(environment):
    [stale] = environment.glob("lib/*/site-packages/deepspeed/stale.py")
    status, _ = interrupt(environment, signal.SIGINT, lambda at: any(at.glob("deepwheel-*")))
    assert status == 130
    assert list(stale.parent.iterdir()) == [stale]
