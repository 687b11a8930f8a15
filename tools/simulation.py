"""Builds the simulated CUDA runtime, and says how a process is put on it."""

from __future__ import annotations

import os

from . import native
from .paths import BUILD, ROOT
from .targets import find_target


def variables() -> dict[str, str]:
    """The environment in which torch finds a simulated GPU, in a process and its children."""
    path = [str(ROOT / "tests/cuda_runtime/site"), os.environ.get("PYTHONPATH", "")]
    compiler = native.zig(find_target(), BUILD)
    return {
        "SIMULATED_CUDA_RUNTIME": str(compiler.cuda_runtime()),
        "DS_ACCELERATOR": "cuda",
        "EMULATOR": str(compiler.emulator()),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
    }
