"""Compiles src/cuda/kernels/*.cu for every architecture, into one C++ file of byte arrays."""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from . import includes, nvrtc, selection
from .paths import BUILD, ROOT
from .targets import Target

FOLDER = BUILD / "cuda"
KERNELS = ROOT / "src/cuda/kernels"
# As on the CPU, a multiply and an add fuse only where a rule says so.
FLAGS = ("--std=c++20", "--fmad=false", "--device-as-default-execution-space")


def modules() -> list[Path]:
    """Returns the .cu files to build. Each is named after its op, but several share rowwise.cu."""
    return [path for path in sorted(KERNELS.glob("*.cu")) if selection.is_wanted(path.stem)]


def kernel_names(module: Path) -> list[str]:
    return re.findall(r"^DW_KERNEL\((\w+),", module.read_text(encoding="utf-8"), re.MULTILINE)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _cached(name: str, make: Callable[[], bytes]) -> Path:
    """Returns the file of that name in FOLDER, made if it is missing and never rewritten."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    path = FOLDER / name
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.with_suffix(".part").write_bytes(make())
            path.with_suffix(".part").replace(path)
    return path


def compiled(module: Path, image: str) -> bytes:
    source = ROOT / "src"
    files = {
        path.relative_to(source).as_posix(): path.read_text(encoding="utf-8")
        for path in (module, *sorted(includes.closure(module) - {module}))
        if path.is_relative_to(source)
    }
    inputs = repr((files, FLAGS, importlib.metadata.version(nvrtc.PACKAGE))).encode()
    return _cached(
        f"{module.stem}-{image}-{_digest(inputs)}",
        lambda: nvrtc.compile_image(next(iter(files)), files, image, FLAGS),
    ).read_bytes()


def _array(kind: str, name: str, items: list[str]) -> str:
    return f"constexpr std::array<{kind}, {len(items)}> {name}{{{{{', '.join(items)}}}}};"


def images_source(target: Target) -> Path:
    """Writes and returns the C++ file that defines what src/cuda/images.h declares."""
    images = selection.images(also_by_default=target.own_images) if modules() else []
    pairs = [(module, image) for image in images for module in modules()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        codes = list(pool.map(lambda pair: compiled(*pair), pairs))

    lines = ["#include <array>", '#include "cuda/images.h"', "namespace dw::cuda {", "namespace {"]
    for module in modules():
        names = [f'"{name}"' for name in kernel_names(module)]
        lines.append(_array("const char*", module.stem, names))
    for (module, image), code in zip(pairs, codes):
        text = "".join(f"\\x{byte:02x}" for byte in code)  # compiles far faster than numbers
        lines.append(f'alignas(16) constexpr char {module.stem}_{image}[] = "{text}";')
    rows = {}
    for image in images:
        lines.append(
            _array("Module", image, [f"{{{m.stem}_{image}, {m.stem}}}" for m in modules()])
        )
        capability, is_ptx = int(image.partition("_")[2]), image.startswith("compute")
        rows[is_ptx, -capability] = f'{{"{image}", {capability}, {int(is_ptx)}, {image}}}'
    lines += [
        _array("Image", "kImages", [rows[rank] for rank in sorted(rows)]),
        "}",
        "std::span<const Image> images() { return kImages; }",
        f'const char* image_names() {{ return "{" ".join(images)}"; }}',
        "}\n",
    ]
    source = "\n".join(lines).encode("ascii")
    return _cached(f"images-{_digest(source)}.cpp", lambda: source)
