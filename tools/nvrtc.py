"""Compiles CUDA with NVRTC, from its PyPI package. That needs no toolkit, driver or GPU."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatch

PACKAGE = "nvidia-cuda-nvrtc-cu12"


@functools.cache
def _library() -> ctypes.CDLL:
    def load(*patterns: str) -> ctypes.CDLL:
        files = importlib.metadata.files(PACKAGE) or []
        [file] = [each for each in files if any(fnmatch(each.name, p) for p in patterns)]
        return ctypes.CDLL(str(file.locate()))

    # NVRTC opens its built-ins by bare name, which finds them only once they are loaded.
    load("libnvrtc-builtins.so.*", "nvrtc-builtins64_???.dll")
    return load("libnvrtc.so.12", "nvrtc64_120_0.dll")


def _strings(items: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [item.encode() for item in items]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _library()[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _library()[f"nvrtcGet{kind}"](program, buffer)
    return buffer.raw


def compile_image(name: str, files: Mapping[str, str], image: str, flags: Sequence[str]) -> bytes:
    """Returns a cubin for sm_N, or PTX for compute_N. Includes come from `files`, not the disk."""
    nvrtc, program = _library(), ctypes.c_void_p()
    # With its cache on, NVRTC calls into any driver that it finds, the tests' emulator too.
    options = [f"--gpu-architecture={image}", "--no-cache", *flags]
    headers = (len(files), _strings(files.values()), _strings(files))
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), files[name].encode(), b"kernel", *headers):
        raise SystemExit(f"NVRTC could not start on {name}")
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise SystemExit(f"{name} does not compile for {image}:\n{log}")
        return _output(program, "CUBIN" if image.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
