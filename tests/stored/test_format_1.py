"""Every kind of checkpoint that commit 0e2df29 wrote still opens, with the right values."""

import json
import tarfile
import traceback
from pathlib import Path

import pytest

from ..support import installs
from ..support.machine import linux_only
from ..support.releases import is_release
from . import engines, states
from .write import ARCHIVE, EXPECTED, on_ranks

WRITERS = ("0.11.2", "0.17.5", "0.20.3")
# Later DeepSpeeds lay out these optimizers differently: bfloat16 without ZeRO, and experts' groups.
ONLY_ON_THEIR_RELEASE = {"0.11.2/no-zero-bf16", "0.17.5/no-zero-bf16", "0.11.2/split"}


def unpack(folder, writers):
    with tarfile.open(ARCHIVE) as archive:
        for entry in archive:
            if entry.name.startswith(tuple(writers)):
                (path := folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(entry).read())


def open_each(ranks, writers):
    """Returns a traceback, or None, for each stored checkpoint of this many ranks."""
    outcomes = {}
    for writer in writers:
        for name, expected in json.loads(Path(writer, EXPECTED).read_text()).items():
            kind, folder = engines.KINDS.get(name), Path(writer, name)
            if (kind.ranks if kind else 1) != ranks:
                continue
            if f"{writer}/{name}" in ONLY_ON_THEIR_RELEASE and not is_release(f"=={writer}"):
                continue
            try:
                if kind:
                    engines.check(kind, folder, expected)
                else:
                    states.kinds()[name][1](folder, expected)
                outcomes[folder.as_posix()] = None
            except Exception:
                outcomes[folder.as_posix()] = traceback.format_exc()
    return outcomes


def assert_all_open(folder, writers, ranks, path=None):
    unpack(folder, writers)
    for outcomes in on_ranks(open_each, ranks, folder, writers, path=path):
        assert {name.split("/")[0] for name in outcomes} == set(writers)
        failures = [f"{name}: {text}" for name, text in outcomes.items() if text]
        assert not failures, "\n".join(failures)


@linux_only
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.by_release), 2])
def test_on_the_installed_release(tmp_path, ranks):
    assert_all_open(tmp_path, [each for each in WRITERS if is_release(f">={each}")], ranks)


@linux_only
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow(group="compat"))])
@pytest.mark.parametrize("writer", WRITERS)
def test_on_the_release_that_wrote_them(tmp_path, writer, ranks):
    assert_all_open(tmp_path, [writer], ranks, installs.our_wheel(writer))
