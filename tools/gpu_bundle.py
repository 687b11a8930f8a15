"""Makes dist/gpu-check.zip, which checks a built wheel on a machine with a GPU and no network."""

from __future__ import annotations

import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from . import wheels
from .environment import run
from .gpu_check import packages
from .paths import ROOT
from .targets import LINUX

MAX_BYTES = 50_000_000
PYTHON = "3.12"
SOURCES = (
    *("pyproject.toml", "tools/__init__.py", "tools/paths.py", "bench/*.py"),
    *("tests/**/*.py", "tools/gpu_check/*.py"),
)
MAIN = "from tools.gpu_check.main import main\n\nraise SystemExit(main())\n"


def download(folder: Path, python: str, *arguments: str) -> list[Path]:
    run(
        *(sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder),
        *("--python-version", python, "--only-binary", ":all:"),
        *("--platform", "manylinux2014_x86_64", "--platform", "manylinux_2_28_x86_64"),
        *arguments,
    )
    return list(folder.iterdir())


def main() -> None:
    bundle = ROOT / "dist/gpu-check.zip"
    bundle.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=bundle.parent) as folder:
        download(Path(folder, "wheels"), PYTHON, *packages.REQUIRED)
        carried = download(Path(folder, "wheels"), PYTHON, "--no-deps", *packages.CLIENTS)
        older = ("--no-deps", *packages.OLDER_TRANSFORMERS)
        for python in {PYTHON, sysconfig.get_python_version()}:  # The rehearsal uses this one.
            carried += download(Path(folder, "older-wheels"), python, *older)
        files = {
            "stock.tar.gz": wheels.sdist(),
            **{path.relative_to(folder).as_posix(): path for path in carried},
            f"wheels/{wheels.deepspeed_wheel(LINUX).name}": wheels.deepspeed_wheel(LINUX),
            **{p.relative_to(ROOT).as_posix(): p for each in SOURCES for p in ROOT.glob(each)},
        }
        partial = Path(folder, bundle.name)
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("__main__.py", MAIN)
            for name, path in files.items():
                archive.write(path, name)
        if (size := partial.stat().st_size) > MAX_BYTES:
            raise SystemExit(f"The bundle is {size} bytes, and the limit is {MAX_BYTES}.")
        partial.replace(bundle)
    print(f"{bundle} ({size / 1e6:.1f} MB). On the GPU machine: python3 {bundle.name}")


if __name__ == "__main__":
    main()
