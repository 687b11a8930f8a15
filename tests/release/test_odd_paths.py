"""An odd or unreadable path gets one message from every command, and changes nothing."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import deepwheel
from deepwheel import cli
from deepwheel.release.index import write_index
from tools import wheels

from ..support.installs import OLDEST
from ..support.machine import linux_only
from .made_up import wheel_of

pytestmark = linux_only
WHEEL = "demo-1.0-py3-none-any.whl"
TOOL = (sys.executable, "-m", "deepwheel")
# By path: words of the cause, and of the remedy.
ODD = {
    "~nobody-has-this-name/x": ("no home folder", "Start with ~/"),
    "": ("empty", "Give a path"),
    "file/x": ("Not a directory", "not a folder"),
    "new/../" * 900 + "x": ("too long", "shorter"),
    "n" * 300: ("too long", "shorter"),
    "loop/x": ("symbolic links", "back to itself"),
    "locked/x": ("Permission denied", "permissions"),
}


@contextlib.contextmanager
def permissions_in_force():
    """Takes away root's right to ignore permissions, in this thread."""
    libc = ctypes.CDLL(None)
    header, held = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, held) == 0
    # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH
    assert libc.capset(header, (ctypes.c_uint32 * 6)(held[0] & ~0b110, *held[1:])) == 0
    try:
        yield
    finally:
        libc.capset(header, held)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def untouched(tmp_path, monkeypatch, refused):
    """Runs a command, with these modes on these paths. It must fail and change nothing."""
    monkeypatch.chdir(tmp_path)

    def attempt(*arguments, modes=()):
        before = contents(tmp_path)
        for path, mode in modes:
            Path(path).chmod(mode)
        try:
            with permissions_in_force():
                message = refused(*arguments)
        finally:
            for path, _ in modes:
                Path(path).chmod(0o755)
        assert contents(tmp_path) == before
        assert message.count("\n") == 1
        return message

    return attempt


@pytest.mark.parametrize("path", ODD, ids=lambda path: path[:12])
@pytest.mark.parametrize(
    "command",
    [
        "build --sdist",
        "build --runtime",
        "install --sdist",
        "index",
        "link --cuda 12",
        f"link --cuda 12 {WHEEL} -o",
    ],
)
def test_an_odd_path(tmp_path, untouched, command, path):
    wheel_of(tmp_path)
    Path("file").touch()
    Path("loop").symlink_to("loop")
    Path("locked").mkdir()
    message = untouched(*command.split(), path, modes=[("locked", 0)])
    if command.endswith("-o") and path == "loop/x":
        assert "loop/x" in message
    else:
        assert [words for words in ODD[path] if words not in message] == []


def test_a_failed_build_leaves_no_new_folders(untouched):
    message = untouched("build", "--sdist", wheels.sdist(OLDEST), "-o", f"a/b/{'n' * 300}")
    assert "shorter" in message


def test_a_tilde_that_means_something(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(wheel_of(tmp_path / "here").parent)
    for typed, meant in (("~/out", "out"), ("./~out", "here/~out")):
        assert cli.main(["link", WHEEL, "--cuda", "12", "-o", typed]) == 0
        assert (tmp_path / meant / WHEEL).exists()


def test_an_unreadable_wheel_is_not_called_damaged(tmp_path, untouched):
    wheel_of(tmp_path)
    assert "Cannot read" in untouched("link", WHEEL, "--cuda", "12", modes=[(WHEEL, 0)])


def test_an_unreadable_part_of_the_runtime(tmp_path, untouched, monkeypatch):
    shutil.copytree(Path(deepwheel.__file__).with_name("runtime"), "copy/runtime")
    monkeypatch.setattr("deepwheel.release.runtime.__file__", "copy/release/runtime.py")
    modes = [("copy/runtime/inference", 0)]
    assert "inference" in untouched("build", "--sdist", wheels.sdist(OLDEST), modes=modes)


@pytest.fixture
def indexed(tmp_path):
    """Makes an index, and then adds a wheel, so that the next run has something to write."""
    wheel_of(tmp_path / "v1")
    wheel_of(tmp_path / "v2", version="2.0")
    write_index(tmp_path)
    wheel_of(tmp_path / "v1", name="another")


@pytest.mark.parametrize(
    ("path", "mode"),
    [
        ("v2", 0),
        ("v2", 0o444),
        ("v2", 0o333),
        ("v2", 0o555),
        ("v2/demo-2.0-py3-none-any.whl", 0),
        ("simple", 0),
        ("simple", 0o555),
        ("simple/demo", 0o555),
        ("simple/demo/index.html", 0),
    ],
)
def test_the_index_is_written_whole_or_not_at_all(indexed, untouched, path, mode):
    message = untouched("index", ".", modes=[(path, mode)])
    assert path in message
    assert "Permission denied" in message


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("v3", lambda path: path.symlink_to("unmounted")),
        ("v3", lambda path: path.symlink_to("v3")),
        ("v2/gone-1.0-py3-none-any.whl", lambda path: path.symlink_to("unmounted")),
        ("v2/pipe-1.0.tar.gz", lambda path: os.mkfifo(path)),
        ("simple/another", Path.touch),
        ("v1/another-1.0-py3-none-any.whl.metadata", Path.mkdir),
    ],
)
def test_something_in_the_indexs_way(indexed, untouched, name, make):
    make(Path(name))
    assert name in untouched("index", ".")


def test_a_current_folder_that_is_gone(tmp_path, monkeypatch, refused):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert "current folder" in refused("doctor")


def test_the_doctor_with_no_temporary_folder(tmp_path, monkeypatch, refused):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert "absent" in refused("doctor")


@pytest.mark.parametrize("cause", ["Broken pipe", "No space left"])
def test_output_that_goes_nowhere(tmp_path, cause):
    wheel_of(tmp_path)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe, Path("/dev/full").open("wb") as full:
        streams = {"stdout": pipe if "pipe" in cause else full, "stderr": subprocess.PIPE}
        result = subprocess.run((*TOOL, "index", "."), cwd=tmp_path, text=True, **streams)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert cause in result.stderr
