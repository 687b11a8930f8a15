"""Installs DeepSpeed from a git URL, with no compiler and no activated environment."""

import json
import shutil
import sys
import venv
from pathlib import Path

import pytest

from tools import wheels
from tools.paths import ROOT
from tools.targets import find_target

from ..support.installs import OLDEST
from ..support.machine import linux_only, require_program
from ..support.processes import run
from .environments import UV, another_deepspeed, lend_torch

pytestmark = linux_only
OTHER = f"{OLDEST}+unknown"  # It sorts above ours.


def folder_of_links(folder, targets):
    folder.mkdir()
    for target in targets:
        (folder / Path(target).name).symlink_to(target)
    return folder


def check_install(environment, site, **where):
    install = (environment / "bin/deepwheel", "install", OLDEST, "--sdist", wheels.sdist(OLDEST))
    output = run(*install, **where)
    assert not (site / "deepspeed/stale.py").exists()

    (site / "deepspeed/constants.py").unlink()
    run(*install, **where)  # The same version again repairs it.
    report = json.loads(run(environment / "bin/ds_doctor", "--json", **where).stdout)
    assert report["deepspeed"].startswith(f"{OLDEST}+dw.")

    owned = [site / name for name in ("deepspeed", "_deepwheel")]
    assert all(each.exists() for each in owned)
    run(environment / "bin/python", "-m", "pip", "uninstall", "-y", "deepspeed", **where)
    left = [*site.glob("deepspeed*"), *(environment / "bin").glob("ds*")]
    assert [each for each in (*owned, *left) if each.exists()] == []
    return output.stdout + output.stderr


@pytest.mark.slow(group="packaging")
def test_with_pip_from_git(tmp_path):
    git, clone, environment = require_program("git"), tmp_path / "clone", tmp_path / "my env"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".git", "build", "dist"))
    run(git, "init", "-q", cwd=clone)
    run(git, "add", ".", cwd=clone)
    run(git, "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "test", cwd=clone)

    venv.create(environment, with_pip=True, symlinks=True)
    where = {"cwd": tmp_path, "PATH": folder_of_links(tmp_path / "path", [git])}
    sources = (f"git+{clone.as_uri()}", another_deepspeed(tmp_path, OTHER))
    # One image shows that NVRTC runs here. All eight would take minutes more.
    run(environment / "bin/pip", "install", *sources, **where, TORCH_CUDA_ARCH_LIST="8.6")
    assert "Uninstalling deepspeed" in check_install(environment, lend_torch(environment), **where)


def test_with_uv(tmp_path):
    environment = tmp_path / "env"
    run(UV, "venv", "--python", sys.executable, environment)
    sources = (
        wheels.runtime_wheel(find_target()),
        another_deepspeed(tmp_path, OTHER),
        "nvidia-ml-py",
    )
    run(UV, "pip", "install", "--python", environment, *sources)
    where = {"cwd": tmp_path, "PATH": folder_of_links(tmp_path / "path", [UV]), "UV_OFFLINE": 1}
    assert "- deepspeed==" in check_install(environment, lend_torch(environment), **where)
