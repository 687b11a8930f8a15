"""Loads the stand-in for NVIDIA's driver into this process."""

import ctypes
import functools
import os

import pytest
import torch

needs_no_gpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the real driver holds the emulator's name"
)


@functools.cache
def path():
    """Builds the emulator, unless the variable EMULATOR names one that is built already."""
    if given := os.environ.get("EMULATOR"):
        return given
    from tools import native, paths, targets

    return str(native.zig(targets.find_target(), paths.BUILD).emulator())


@functools.cache
def load():
    emulator = ctypes.CDLL(path())
    emulator.emulator_launches.restype = emulator.emulator_argument_bytes.restype = ctypes.c_int64
    emulator.emulator_last_stream.restype = ctypes.c_void_p
    return emulator
