"""Builds stock DeepSpeed's CUDA ops from its sdist, for the GPU benchmarks to compare with."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any


def _sdist_folder(text: str) -> Path:
    folder = Path(text).resolve()
    for each in (folder, *sorted(folder.glob("deepspeed-*"))):
        if (each / "csrc").is_dir():
            return each
    raise argparse.ArgumentTypeError(f"{text} holds no unpacked DeepSpeed sdist")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stock", type=_sdist_folder, help="an unpacked sdist to compare with")
    parser.add_argument("--build-only", action="store_true", help="compile stock's ops, and stop")


def compile_op(source: Path, files: list[Path], more_flags: list[str], *link_flags: str) -> Any:
    """Compiles stock's source files with nvcc, or reuses an earlier build, and loads them."""
    from torch.utils.cpp_extension import load

    folder = files[0].parent
    flags = ["-O3", "-DVERSION_GE_1_1", "-DVERSION_GE_1_3", "-DVERSION_GE_1_5"]
    return load(
        f"stock_{folder.name}",
        list(map(str, files)),
        extra_cflags=[*flags, *(each for each in more_flags if each.startswith("-D"))],
        extra_cuda_cflags=[*flags, *more_flags],
        extra_ldflags=list(link_flags),
        extra_include_paths=list(map(str, (source / "csrc/includes", folder, folder / "includes"))),
    )
