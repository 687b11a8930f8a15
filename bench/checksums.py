"""Times async_io's CRC-32 against zlib's, with and without a copy."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from deepspeed.ops.op_builder import AsyncIOBuilder

from .race import race, speedup
from .verdicts import report

TARGET = 2
SIZES = {"1 MiB": 1 << 20, "256 MiB": 1 << 28}  # in the processor's cache, and far beyond it


def checksum(is_copying: bool) -> bool:
    op, is_met = AsyncIOBuilder().load(), True
    print(f"{'copy-crc32' if is_copying else 'crc32'}, beside zlib {zlib.ZLIB_RUNTIME_VERSION}")
    for name, size in SIZES.items():
        source = torch.randint(256, (size,), dtype=torch.uint8)
        target = torch.zeros_like(source)

        def with_zlib(source: torch.Tensor = source, target: torch.Tensor = target) -> int:
            if is_copying:
                target.numpy()[:] = source.numpy()
            return zlib.crc32(source.numpy().data)

        ours = partial(op.copy_crc32, target, source) if is_copying else partial(op.crc32, source)
        if ours() != with_zlib():
            raise SystemExit("The checksums differ, so the times would mean nothing.")
        times = race({"ours": ours, "zlib": with_zlib}, rounds=15)
        ratio, rate = speedup(times, "ours", "zlib"), size / median(times["ours"]) / 1e9
        figures = (f"  {name:8}{rate:6.1f} GB/s", f"{ratio:.2f}x zlib (target {TARGET})")
        is_met &= report(ratio >= TARGET, *figures)
    return is_met


BENCHMARKS: dict[str, Callable[[], bool]] = {
    "crc32": partial(checksum, is_copying=False),
    "copy-crc32": partial(checksum, is_copying=True),
}
