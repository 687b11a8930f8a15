"""Tests `dev.py release` and the workflow that runs it."""

import io
import json
import os
import sys
import tarfile
import zipfile

import pytest
import yaml

from deepwheel.release.matrix import PLATFORMS, PYTHONS
from tools import conda, release
from tools.paths import BUILD, ROOT

from ..support.installs import VERSIONS, whole_release
from ..support.machine import require_x86_linux
from ..support.processes import run
from .made_up import library_needing, wheel_of

pytestmark = pytest.mark.slow(group="packaging")
WORKFLOW = ROOT / ".github/workflows/release.yml"


@pytest.fixture(autouse=True)
def _on_linux():
    require_x86_linux()


def test_every_file_is_there_with_its_checksum():
    checked = run("sha256sum", "--check", "--strict", "SHA256SUMS", cwd=whole_release()).stdout
    files = [*whole_release().glob("*.whl"), *whole_release().glob("*.tar.gz")]
    assert sorted(checked.splitlines()) == sorted(f"{each.name}: OK" for each in files)
    assert len(files) == len(PLATFORMS) * (len(VERSIONS) + 1) + 1


def test_nothing_tells_where_it_was_built():
    places = [os.fsencode(each) for each in (ROOT, sys.prefix, os.path.expanduser("~/.cache"))]  # noqa: PTH111
    for wheel in whole_release().glob("deepwheel-*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for name in archive.namelist():
                assert [each for each in places if each in archive.read(name)] == [], name


def test_the_sdist_has_all_that_a_build_reads():
    [sdist] = whole_release().glob("*.tar.gz")
    with tarfile.open(fileobj=io.BytesIO(sdist.read_bytes())) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    folders = ("include", "licenses", "python", "src", "tools")
    needed = {
        path.relative_to(ROOT).as_posix()
        for path in (each for folder in folders for each in (ROOT / folder).rglob("*"))
        if path.is_file() and path.parent.name != "__pycache__"
    }
    assert {*needed, "LICENSE", "NOTICE", "README.md", "pyproject.toml"} <= names


def test_a_wheel_that_would_not_do_stops_the_release(tmp_path, monkeypatch):
    files = {"demo/a.so": library_needing("libcublas.so.12")}
    wheel = wheel_of(tmp_path, files, tag="py3-none-manylinux_2_17_x86_64")
    monkeypatch.setattr(release, "_build", lambda: [wheel])
    with pytest.raises(SystemExit, match="auditwheel"):
        release.release(tmp_path / "dist")
    monkeypatch.setattr(release, "MAX_WHEEL_BYTES", 100)
    with pytest.raises(SystemExit, match="the limit is 100"):
        release.release(tmp_path / "dist")
    assert not (tmp_path / "dist").exists()


def test_the_workflow_passes_actionlint():
    programs = conda.install_programs(["actionlint ==1.7.12", "shellcheck"], BUILD / "actionlint")
    result = run(programs / "actionlint", "-shellcheck", programs / "shellcheck", WORKFLOW)
    assert result.stdout == ""


def test_the_workflow_tries_everything_and_may_write_little():
    whole = yaml.safe_load(WORKFLOW.read_bytes())
    printed = run(sys.executable, "-m", "tools.workflow").stdout
    outputs = dict(line.split("=", 1) for line in printed.splitlines())
    assert outputs.keys() == whole["jobs"]["plan"]["outputs"].keys()
    assert "plan.outputs.trials" in whole["jobs"]["try"]["strategy"]["matrix"]["include"]
    for platform in PLATFORMS:
        rows = [each for each in json.loads(outputs["trials"]) if each["runner"] == platform.runner]
        assert {each["python"] for each in rows} == set(PYTHONS)
        assert {each["deepspeed"] for each in rows} == set(VERSIONS)
    writes = {
        (name, scope)
        for name, job in whole["jobs"].items()
        for scope, level in job["permissions"].items()
        if level == "write"
    }
    assert whole["permissions"] == {}
    assert writes == {
        *(("publish", scope) for scope in ("contents", "id-token", "attestations")),
        *(("deploy", scope) for scope in ("pages", "id-token")),
    }
