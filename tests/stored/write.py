"""Writes format-1.tar.xz with DeepSpeed wheels from commit 0e2df29. README.md has the command."""

import io
import json
import os
import sys
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ..support.processes import in_fresh_process
from ..support.releases import is_release
from ..training.runs import join
from . import engines, states

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")
EXPECTED = "expected.json"


def on_ranks(function, ranks, folder, *arguments, path=None):
    """Returns what `function(ranks, *arguments)` gives on each rank, which runs in `folder`."""
    with tempfile.TemporaryDirectory() as meeting, ThreadPoolExecutor(ranks) as pool:
        shared = (function, arguments, folder, Path(meeting), ranks)
        jobs = [
            pool.submit(in_fresh_process, _as_rank, *shared, rank, path=path, DS_ACCELERATOR="cpu")
            for rank in range(ranks)
        ]
        return [job.result() for job in jobs]


def _as_rank(function, arguments, folder, meeting, ranks, rank):
    os.chdir(folder)  # A checkpoint holds its config, so nvme_path is relative.
    join(meeting, rank, ranks)
    return function(ranks, *arguments)


def write_kinds(ranks, version):
    expected = {}
    for name, kind in engines.KINDS.items():
        if kind.ranks == ranks and is_release(kind.releases):
            expected[name] = engines.write(kind, Path(version, name))
    for name, (save, _) in states.kinds().items() if ranks == 1 else ():
        Path(version, name).mkdir()
        expected[name] = save(Path(version, name))
    torch.distributed.barrier()
    return expected


def pack(folder, versions):
    files = sorted(path for each in versions for path in (folder / each).rglob("*"))
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for path in files:
            if path.is_file() and path.suffix != ".py":
                data = path.read_bytes()
                assert not any(os.fsencode(each) in data for each in (folder, sys.prefix)), path
                entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))


def main(wheels):
    with tempfile.TemporaryDirectory() as temporary:
        folder, versions = Path(temporary), []
        for wheel in map(Path, wheels):
            versions.append(version := wheel.name.split("-")[1].split("+")[0])
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site := folder / wheel.stem)
            expected = {}
            for ranks in (1, 2):
                expected.update(on_ranks(write_kinds, ranks, folder, version, path=site)[0])
            (folder / version / EXPECTED).write_text(json.dumps(expected))
        pack(folder, versions)


if __name__ == "__main__":
    from tests.stored import write  # The child processes find its functions by that name.

    write.main(sys.argv[1:])
