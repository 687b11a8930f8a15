"""Builds all that a release holds, checks it, and writes its index."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from deepwheel.release.errors import ReleaseError
from deepwheel.release.index import sha256_of, write_index
from deepwheel.release.matrix import RELEASES
from deepwheel.release.output import whole_file, write_whole

from . import wheels
from .paths import ROOT
from .targets import TARGETS

MAX_WHEEL_BYTES = 15_000_000


def _build() -> Iterator[Path]:
    for number, target in enumerate(TARGETS.values(), 1):
        print(f"[{number}/{len(TARGETS)}] Compiling for {target.name}", flush=True)
        yield wheels.runtime_wheel(target)
        for release in RELEASES:
            yield wheels.deepspeed_wheel(target, release.version)
    yield wheels.source_archive()


def _output_of(tool: str, *arguments: str | Path) -> str:
    command = [sys.executable, "-m", tool, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{result.stdout}{result.stderr}{tool} refuses the release.")
    return result.stdout


def _audited_tag(wheel: Path) -> str:
    """Returns the most widely usable manylinux tag that the wheel's libraries allow."""
    return str(json.loads(_output_of("auditwheel", "show", "--json", wheel))["overall_tag"])


def _check(files: list[Path]) -> None:
    print("Checking sizes, auditwheel and twine", flush=True)
    for path in files:
        if (size := path.stat().st_size) >= MAX_WHEEL_BYTES:
            raise SystemExit(f"{path.name} is {size} bytes, and the limit is {MAX_WHEEL_BYTES}.")
        if "manylinux" in path.name and (tag := _audited_tag(path)) not in path.name:
            raise SystemExit(f"auditwheel says that {path.name} should be tagged {tag}.")
    _output_of("twine", "--no-color", "check", "--strict", *files)


def release(folder: Path, base_url: str | None = None, page_url: str | None = None) -> None:
    files = []
    for path in _build():
        print(f"  {path.name}  {path.stat().st_size / 1e6:.1f} MB", flush=True)
        files.append(path)
    _check(files)
    for path in files:
        with path.open("rb") as source, whole_file(folder / path.name) as copy:
            shutil.copyfileobj(source, copy)
    sums = (f"{sha256_of(path)}  {path.name}\n" for path in sorted(files, key=lambda p: p.name))
    write_whole(folder / "SHA256SUMS", "".join(sums).encode())
    write_index(folder, base_url=base_url, page_url=page_url)
    print(f"Done. Open {folder / 'index.html'}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py release")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "dist", metavar="DIR")
    parser.add_argument("--base-url", metavar="URL", help="as for `deepwheel index`")
    parser.add_argument("--page-url", metavar="URL", help="as for `deepwheel index`")
    options = parser.parse_args()
    for name in list(os.environ):  # A release is whole, and the same, whatever this shell has set.
        if name.startswith("DS_BUILD_") or name in ("TORCH_CUDA_ARCH_LIST", "SOURCE_DATE_EPOCH"):
            del os.environ[name]
    try:
        release(options.output, options.base_url, options.page_url)
    except ReleaseError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
