"""Times a default aio_handle against Python's file I/O, and fio if it is installed. Linux only.

Reads start with the file out of the cache, and writes end with fsync. BENCH_FOLDER picks the disk.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from deepspeed.ops.op_builder import AsyncIOBuilder

from .race import NEAR_THE_LIMIT, Times, speedup
from .verdicts import word

SIZE, ROUNDS = 1 << 30, 9
FIO_ENGINES = ("libaio", "io_uring")
# Our locked buffers ask for transparent huge pages. With this, glibc 2.35 or later asks for fio's.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def sync_and_evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(path: Path, verb: str, move: Callable[[], object]) -> float:
    start = time.perf_counter()
    move()
    if verb == "write":
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return time.perf_counter() - start


def fio(path: Path, verb: str, engine: str) -> float:
    """Returns the seconds that fio reports for the transfer, which exclude its start-up."""
    job = ("--name=job", f"--filename={path.name}", f"--rw={verb}", "--bs=1M", "--direct=1")
    rest = (f"--ioengine={engine}", "--end_fsync=1", "--group_reporting", "--output-format=json")
    command = ("fio", *job, f"--size={SIZE}", "--iodepth=128", "--iomem=malloc", *rest)
    variables = {**os.environ, **HUGE_PAGES}
    output = subprocess.check_output(command, cwd=path.parent, env=variables)
    return float(json.loads(output)["jobs"][0][verb]["runtime"]) / 1e3


def usable_fio_engines(path: Path) -> list[str]:
    usable = []
    for engine in FIO_ENGINES if shutil.which("fio") else ():
        try:
            fio(path, "read", engine)
            usable.append(engine)
        except subprocess.CalledProcessError:
            print(f"fio cannot use {engine} here")
    return usable


def measure(path: Path, verb: str) -> Times:
    handle = AsyncIOBuilder().load().aio_handle()
    values = torch.randint(256, (SIZE + 1,), dtype=torch.uint8)
    aligned = handle.new_cpu_locked_tensor(SIZE, values).copy_(values[1:])
    handle.sync_pwrite(aligned, path)
    handle.sync_pread(aligned.zero_(), path)
    if not torch.equal(aligned, values[1:]):
        raise SystemExit("The file came back changed, so the times would mean nothing.")

    def python() -> None:
        with path.open("r+b", buffering=0) as file:
            (file.write if verb == "write" else file.readinto)(aligned.numpy().data)

    ours = getattr(handle, f"sync_p{verb}")
    contenders = {
        "ours": partial(timed, path, verb, partial(ours, aligned, path)),
        "ours, unaligned": partial(timed, path, verb, partial(ours, values[1:], path)),
        "Python": partial(timed, path, verb, python),
        **{f"fio {each}": partial(fio, path, verb, each) for each in usable_fio_engines(path)},
    }
    times: Times = {name: [] for name in contenders}
    for index in range(ROUNDS):
        for name in reversed(times) if index % 2 else times:
            if name == "Python":
                # A virtual machine may take back idle memory, and the cache would pay to regain it.
                python()
            sync_and_evict(path)
            times[name].append(contenders[name]())
    return times


def transfer(verb: str, target: float) -> bool:
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_FOLDER", ".")) as folder:
        times = measure(Path(folder, "data"), verb)
    is_met = True
    print(f"aio-{verb}")
    for name, seconds in times.items():
        ratio = speedup(times, "ours", name)
        wanted = target if name == "Python" else NEAR_THE_LIMIT * name.startswith("fio")
        verdict = f" (target {wanted})  {word(ratio >= wanted)}" if wanted else ""
        print(f"  {name:16}{SIZE / median(seconds) / 1e9:6.2f} GB/s  ours is {ratio:.2f}x{verdict}")
        is_met &= ratio >= wanted
    return is_met


BENCHMARKS: dict[str, Callable[[], bool]] = {
    "aio-read": partial(transfer, "read", 1.2),
    "aio-write": partial(transfer, "write", 1.5),
}
