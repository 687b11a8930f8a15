"""Each bad file gives one message, and leaves no wheel."""

import hashlib
import io
import json
import random
import sys
import tarfile
import zipfile

import pytest

from deepwheel.release import archives, matrix, sdist
from deepwheel.release.errors import ReleaseError
from tools import wheels

from ..support.installs import NEWEST, OLDEST
from ..support.machine import linux_only
from ..support.processes import run

ESCAPING = ["../up", "a/../../up", "/etc/up", "C:/up", "a\\..\\..\\up"]


def tar_of(files, kind=tarfile.REGTYPE):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.type, member.linkname = len(data), kind, "../elsewhere"
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zip_of(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo()
            entry.filename = name  # as it is, on Windows too
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@pytest.fixture(params=["sdist", "runtime"])
def fails_on(request, tmp_path, monkeypatch, fails):
    """Builds from an archive of these files. As an sdist it is pinned, to get past the checksum."""

    def attempt(files):
        path = tmp_path / "archive"
        if request.param == "runtime":
            path.write_bytes(zip_of(files))
            return fails("--runtime", path, "--sdist", wheels.sdist())
        path.write_bytes(tar_of(files))
        pinned = matrix.Release(NEWEST, hashlib.sha256(path.read_bytes()).hexdigest())
        monkeypatch.setattr(sdist, "TRIED", (pinned,))
        return fails("--sdist", path)

    return attempt


@pytest.mark.parametrize("name", ESCAPING)
def test_an_entry_that_escapes(fails_on, name):
    assert "leads out of the archive" in fails_on({"fine": b"", name: b"x"})


def test_too_much_when_unpacked(fails_on, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", archives.MIB)
    assert "1 MiB unpacked" in fails_on({"a": bytes(700_000), "b": bytes(700_000)})


def test_too_many_files(fails_on, monkeypatch):
    monkeypatch.setattr(archives, "MAX_FILES", 3)
    assert "3 files" in fails_on(dict.fromkeys("abcd", b""))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_a_link_or_special_file(kind):
    with pytest.raises(ReleaseError, match="link or special file"):
        archives.read_tar(tar_of({"a": b""}, kind), "it")


@pytest.mark.parametrize(
    ("pack", "read"), [(tar_of, archives.read_tar), (zip_of, archives.read_zip)]
)
def test_damage_anywhere_gives_our_error_or_the_right_contents(pack, read):
    chance = random.Random(0)
    files = {f"folder/{index}": chance.randbytes(200) for index in range(3)}
    whole = pack(files)
    assert read(whole, "it") == files
    for _ in range(400):
        place = chance.randrange(len(whole))
        rest = chance.choice([b"", chance.randbytes(1) + whole[place + 1 :]])
        try:
            found = read(whole[:place] + rest, "it")
        except ReleaseError:
            continue
        assert all(files[name] == data for name, data in found.items())


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "holds no built deepwheel runtime"),
        ({"version": "0.0.0", "platform": "win_amd64"}, "is deepwheel '0.0.0'"),
        ({"version": "0.0.0", "platform": "../../x"}, "holds no built deepwheel runtime"),
        ([], "holds no built deepwheel runtime"),
    ],
)
def test_a_runtime_that_is_not_ours(tmp_path, fails, manifest, message):
    files = {} if manifest is None else {"deepwheel/runtime/manifest.json": json.dumps(manifest)}
    (tmp_path / "other.whl").write_bytes(zip_of(files))
    assert message in fails("--runtime", tmp_path / "other.whl", "--sdist", wheels.sdist())


def test_files_that_are_missing_or_mixed_up(tmp_path, fails):
    assert "Cannot read" in fails("--sdist", tmp_path / "absent")
    assert "Cannot read" in fails("--sdist", tmp_path)
    assert "another kind of file" in fails("--runtime", wheels.sdist(), "--sdist", wheels.sdist())
    assert f"is DeepSpeed {OLDEST}, not {NEWEST}" in fails(NEWEST, "--sdist", wheels.sdist(OLDEST))


@pytest.mark.parametrize("typed", ["0.17.5", " v0.17.5 ", "DeepSpeed==0.17.5", "deepspeed-0.17.5"])
def test_a_version_as_people_type_it(typed):
    assert matrix.find_release(typed).version == "0.17.5"


@pytest.mark.parametrize("typed", ["0.17", "0.11", "=>0.17.5", "nonsense"])
def test_an_unknown_version(fails, typed):
    assert f"Choose one of {NEWEST}" in fails(typed)


@pytest.mark.parametrize("typed", ["0.8.3", "deepspeed==0.8.3", "0.9", "0.11.1", "0.10.3+abc"])
def test_an_older_version_is_told_what_to_pin(fails, typed):
    assert "Pin deepspeed==0.11.2" in fails(typed)


def test_a_local_label_names_the_same_release():
    assert matrix.find_release("0.14.2+dw.0.2.0") == matrix.find_release("0.14.2")


@linux_only
def test_a_full_disk_leaves_the_earlier_wheel(output):
    arguments = ("build", "--sdist", wheels.sdist(), "-o", output)
    run(sys.executable, "-m", "deepwheel", *arguments)
    before = {path: path.read_bytes() for path in output.iterdir()}
    limited = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)); "
        "runpy.run_module('deepwheel', run_name='__main__')"
    )
    result = run(sys.executable, "-c", limited, *arguments, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Make room" in result.stderr
    assert {path: path.read_bytes() for path in output.iterdir()} == before
