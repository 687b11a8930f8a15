"""`deepwheel install -r FILE --python PATH`, by pip and by uv, with no index and no compiler."""

import os
import sys
import venv
from importlib.metadata import distributions

import pytest

from deepwheel import __version__, cli
from tools import wheels

from ..support.machine import linux_only
from ..support.processes import run
from .environments import UV, another_deepspeed, lend_torch
from .made_up import wheel_of

pytestmark = linux_only
SLOW = pytest.mark.slow(group="packaging")


class App:
    """A folder with an app's requirements, its wheels, and a Python that has no pip."""

    def __init__(self, folder, installer):
        self.file, self.python = folder / "requirements.txt", folder / "python"
        wheel_of(folder / "wheels", name="nvidia_ml_py")
        wheel_of(folder / "wheels", name="speech", fields="Requires-Dist: voices\n")
        wheel_of(folder / "wheels", name="picky", fields="Requires-Dist: deepspeed<0.17.2\n")
        for version in ("1.0", "2.0"):
            wheel_of(folder / "wheels", name="voices", version=version)
        (folder / "pins.txt").write_text("voices<2")
        if installer == "uv":
            run(UV, "venv", "--python", sys.executable, self.python)
        else:
            venv.create(self.python, symlinks=True)
        run(UV, "pip", "install", "--python", self.python, another_deepspeed(folder, "0.1"))
        self._site = lend_torch(self.python)

    def install(self, *lines, version=()):
        text = "\r\n".join(["--no-index", "-f wheels", "-c pins.txt", "speech  # é", *lines])
        self.file.write_bytes(text.encode("utf-16"))
        return cli.main(["install", *version, "-r", str(self.file), "--python", str(self.python)])

    def versions(self, *names):
        found = {each.name: each.version for each in distributions(path=[str(self._site)])}
        return [found.get(name) for name in names]


@pytest.fixture(params=["pip", "uv"])
def app(request, tmp_path, pip_settings, monkeypatch):
    sdists = [wheels.sdist(each) for each in ("0.17.1", "0.17.5")]
    pip_settings(no_index=1, find_links=" ".join(map(str, sdists)), no_compile=0)
    monkeypatch.setenv("PATH", str(UV.parent) if request.param == "uv" else os.devnull)
    monkeypatch.setenv("UV_OFFLINE", "1")
    return App(tmp_path / "my app é", request.param)


LINK = "https://example.invalid/deepspeed-0.17.1+cu128-cp311-cp311-linux_x86_64.whl"


@pytest.mark.parametrize(
    ("lines", "release", "said"),
    [
        ([f"{LINK} ; sys_platform == 'linux'", "deepspeed==0.9; os_name == 'nt'"], "0.17.1", LINK),
        pytest.param(["deepspeed==0.17.1"], "0.17.1", "Installing", marks=SLOW),
        pytest.param(["deepspeed>=0.16,<=0.17.5"], "0.17.5", "Installing", marks=SLOW),
        pytest.param(["deepspeed<=0.17.5", "picky"], "0.17.1", "need DeepSpeed 0.17.1", marks=SLOW),
    ],
)
def test_our_wheel_is_installed_with_the_rest(app, lines, release, said, capfd):
    assert app.install(*lines) == 0
    expected = [f"{release}+dw.{__version__}", "1.0", "1.0"]
    assert app.versions("deepspeed", "speech", "voices") == expected
    assert said in capfd.readouterr().err


@SLOW
def test_a_linked_package_and_a_version_beside_the_file(app, tmp_path):
    linked = wheel_of(tmp_path, name="linked").as_uri()
    assert app.install(f"linked @ {linked}", "deepspeed>=0.17", version=["0.17.1"]) == 0
    assert app.versions("deepspeed", "linked") == [f"0.17.1+dw.{__version__}", "1.0"]


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["deepspeed>0.17.6,<0.18"], "The nearest is 0.17.6"),
        pytest.param(["deepspeed==0.17.5", "picky"], "Nothing was installed", marks=SLOW),
        pytest.param(["deepspeed==0.17.5", "absent"], "Nothing was installed", marks=SLOW),
    ],
)
def test_a_failure_changes_nothing(app, lines, said, capfd):
    assert app.install(*lines) == 1
    assert said in capfd.readouterr().err
    assert app.versions("deepspeed", "speech") == ["0.1", None]


def test_what_is_no_python_is_named(refused, tmp_path):
    assert "There is no Python at" in refused("install", "--python", tmp_path)
    (program := tmp_path / "program").write_text("#!/bin/sh\necho broken >&2; exit 3")
    program.chmod(0o755)
    assert "does not work as a Python: broken" in refused("install", "--python", program)
