"""Checks the contents of a DeepSpeed wheel."""

import base64
import csv
import hashlib
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from packaging.metadata import Metadata
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from deepwheel import __version__, cli
from tools import wheels
from tools.targets import find_target

from ..support import installs
from ..support.processes import in_fresh_process, run

every_version = installs.versions(pytest.mark.slow(group="packaging"))


def dist_info(version):
    return installs.our_wheel(version) / f"deepspeed-{version}+dw.{__version__}.dist-info"


@pytest.mark.parametrize("version", [installs.OLDEST, installs.NEWEST])
def test_the_same_inputs_give_the_same_bytes(version, output):
    # From the installed runtime this time, in another time zone and hash order, and with no
    # version named. No program is started, and torch is not imported.
    program = (
        "import sys; from deepwheel.cli import main; sys.modules['torch'] = None; "
        "sys.addaudithook(lambda event, _: event != 'subprocess.Popen' or sys.exit(event)); "
        "sys.exit(main())"
    )
    arguments = ("build", "--sdist", wheels.sdist(version), "-o", output)
    result = run(sys.executable, "-c", program, *arguments, TZ="Asia/Tokyo", PYTHONUTF8=1)
    [wheel] = output.iterdir()
    assert result.stdout.strip() == str(wheel)
    assert (
        wheel.name == f"deepspeed-{version}+dw.{__version__}-py3-none-{find_target().wheel_tag}.whl"
    )
    assert wheel.read_bytes() == wheels.deepspeed_wheel(find_target(), version).read_bytes()


@every_version
def test_deepspeeds_files_are_as_released(version):
    source = installs.checkout(version)
    with zipfile.ZipFile(wheels.deepspeed_wheel(find_target(), version)) as wheel:
        ours = {
            name: wheel.read(name) for name in wheel.namelist() if name.startswith("deepspeed/")
        }
    changed = {name for name, data in ours.items() if (source / name).read_bytes() != data}
    assert changed == {"deepspeed/__init__.py", "deepspeed/git_version_info_installed.py"}
    original = (source / "deepspeed/__init__.py").read_bytes()
    assert ours["deepspeed/__init__.py"].partition(b"\n")[2] == original
    needed = {
        path.relative_to(source).as_posix()
        for suffix in ("py", "json", "tr")
        for path in source.glob(f"deepspeed/**/*.{suffix}")
    }
    assert {name for name in needed - ours.keys() if "/csrc/" not in name} == set()


@every_version
def test_the_record_is_true(version):
    path = wheels.deepspeed_wheel(find_target(), version)
    assert parse_wheel_filename(path.name)[1].public == version
    with zipfile.ZipFile(path) as wheel:
        *names, record = wheel.namelist()
        rows = list(csv.reader(wheel.read(record).decode().splitlines()))
        for name, (listed, digest, size) in zip(names, rows[:-1], strict=True):
            data = wheel.read(name)
            assert (listed, int(size)) == (name, len(data))
            assert base64.urlsafe_b64decode(digest[7:] + "=") == hashlib.sha256(data).digest()


@every_version
def test_requirements_and_licences(version):
    metadata = Metadata.from_email((dist_info(version) / "METADATA").read_bytes(), validate=True)
    required = {each.name for each in metadata.requires_dist if each.marker is None}
    assert required >= {"torch", "numpy", "pydantic", "psutil", "packaging"}
    assert not required & {"ninja", "pynvml", "deepwheel"}
    assert ("setuptools" in required) == (Version(version) < Version("0.19.8"))
    ours = {f"deepwheel/{name}" for name in ("LICENSE", "NOTICE", "xsimd.txt", "libcxx.txt")}
    assert set(metadata.license_files) >= {"LICENSE", *ours}
    assert all((dist_info(version) / "licenses" / name).stat().st_size for name in ours)


def test_an_unlisted_release_builds_with_no_index_and_is_not_called_untried(
    output, pip_settings, caplog
):
    sdist = wheels.sdist("0.14.2")
    pip_settings(no_index=1)
    assert cli.main(["build", "--sdist", str(sdist), "-o", str(output)]) == 0
    with zipfile.ZipFile(next(output.glob("deepspeed-0.14.2+dw.*"))) as wheel:
        names = ("/METADATA", "/git_version_info_installed.py")
        texts = [wheel.read(name).decode() for name in wheel.namelist() if name.endswith(names)]
    assert ["untried" in each for each in (*texts, caplog.text)] == [False] * 3


def help_of_every_command(folder):
    statuses = {}
    for entry in PathDistribution(Path(folder)).entry_points.select(group="console_scripts"):
        sys.argv = [entry.name, "--help"]
        with pytest.raises(SystemExit) as ending:
            entry.load()()
        statuses[entry.name] = ending.value.code
    return statuses


@every_version
def test_every_command_starts(version):
    path = installs.our_wheel(version)
    statuses = in_fresh_process(help_of_every_command, dist_info(version), path=path)
    assert statuses.keys() >= {"deepspeed", "ds", "ds_doctor", "ds_report"}
    assert set(statuses.values()) == {0}
