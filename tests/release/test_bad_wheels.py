"""`deepwheel link` and `deepwheel index` refuse a bad wheel, and change nothing."""

import random
import zipfile
from contextlib import suppress

import pytest

from deepwheel.release import any_wheel
from deepwheel.release.errors import ReleaseError
from deepwheel.release.link import link

from ..support.machine import linux_only
from .made_up import library_needing, wheel_of
from .test_bad_files import ESCAPING, zip_of

NAME = "demo-1.0-py3-none-any.whl"


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def whole(tmp_path):
    return contents(wheel_of(tmp_path / "whole", {"demo/a.txt": random.Random(0).randbytes(3000)}))


@pytest.fixture(params=["link", "index"])
def fails_on(request, tmp_path, output, refused):
    def attempt(data, name=NAME):
        path = tmp_path / "in" / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        if request.param == "link":
            message = refused("link", path, "--cuda", 12, "-o", output)
        else:
            message = refused("index", path.parent)
        assert [(each, each.read_bytes()) for each in path.parent.iterdir()] == [(path, data)]
        path.unlink()
        return message

    return attempt


@pytest.mark.parametrize("name", [*ESCAPING, "../up/"])
def test_an_entry_that_escapes(fails_on, whole, name):
    assert "leads out of the archive" in fails_on(zip_of({**whole, name: b""}))


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_FILES", 3), ("MAX_UNPACKED_BYTES", 50_000), ("MAX_TEXT_BYTES", 10)]
)
def test_too_large(fails_on, whole, monkeypatch, limit, value):
    monkeypatch.setattr(any_wheel, limit, value)
    assert "past the limit" in fails_on(zip_of({**whole, "zeros": bytes(100_000)}))


def test_damage(fails_on, whole):
    data = zip_of(whole)
    no_metadata = {name: each for name, each in whole.items() if "METADATA" not in name}
    flipped = data[:500] + bytes([data[500] ^ 1]) + data[501:]
    twice = zip_of({**whole, "demo/b.txt": b""}).replace(b"demo/b.txt", b"demo/a.txt")
    for each in (b"", data[:-30], flipped, twice, zip_of(no_metadata), zip_of({"a": b""})):
        assert "damaged" in fails_on(each)


@pytest.mark.parametrize("name", ["demo.whl", "demo-2.0-py3-none-any.whl"])
def test_a_wheel_that_was_renamed(fails_on, whole, name):
    assert "its first name" in fails_on(zip_of(whole), name)


@pytest.mark.parametrize("change", [{"demo/a.txt": b"other"}, {"new": b""}, {"demo/a.txt": None}])
def test_link_does_not_vouch_for_a_changed_file(tmp_path, output, refused, whole, change):
    files = {name: data for name, data in {**whole, **change}.items() if data is not None}
    (tmp_path / NAME).write_bytes(zip_of(files))
    message = refused("link", tmp_path / NAME, "--cuda", 12, "-o", output)
    assert "damaged" in message
    assert next(iter(change)) in message


@linux_only
def test_damage_anywhere_gives_our_error_or_the_right_contents(tmp_path, output):
    chance, library = random.Random(0), library_needing("libnccl.so.2")
    path = wheel_of(tmp_path, {"a.so": library})
    data, expected = path.read_bytes(), contents(link(path, cuda=12, folder=output)[0])

    def spoiled(data):
        place = chance.randrange(len(data))
        return data[:place] + chance.randbytes(1) + data[place + 1 :]

    for _ in range(200):
        path.write_bytes(spoiled(data))
        with suppress(ReleaseError):
            assert contents(link(path, cuda=12, folder=output)[0]) == expected
    for _ in range(200):  # The archive is sound, but its library is not.
        with suppress(ReleaseError):
            link(wheel_of(tmp_path, {"a.so": spoiled(library)}), cuda=12, folder=output)
