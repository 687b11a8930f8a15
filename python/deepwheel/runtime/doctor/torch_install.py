"""Inspects the installed torch and its NVIDIA packages on disk, without importing them."""

from __future__ import annotations

import csv
import importlib.util
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..nvidia import libraries


@dataclass(frozen=True)
class TorchInstall:
    folder: Path
    cuda: tuple[int, int] | None
    is_rocm: bool
    distribution: metadata.Distribution | None


def find_torch() -> TorchInstall | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or not spec.origin or not spec.submodule_search_locations:
        return None
    folder = Path(spec.origin).parent
    try:
        text = (folder / "version.py").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
    cuda = re.search(r"^cuda\b.*= *['\"](\d+)\.(\d+)", text, re.MULTILINE)
    return TorchInstall(
        folder,
        (int(cuda[1]), int(cuda[2])) if cuda else None,
        re.search(r"^hip\b.*= *['\"]", text, re.MULTILINE) is not None,
        next(iter(metadata.distributions(name="torch", path=[str(folder.parent)])), None),
    )


def installed(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def nvidia_requirements(
    distribution: metadata.Distribution | None, extras: tuple[str, ...] = ()
) -> Iterator[Requirement]:
    """Yields a distribution's NVIDIA requirements that apply on this machine.

    Later torch releases name most of them as extras of cuda-toolkit.
    """
    for line in (distribution.requires if distribution else None) or ():
        requirement = Requirement(line)
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if marker and not any(marker.evaluate({"extra": each}) for each in ("", *extras)):
            continue
        requirement.name, requirement.marker = name, None
        if name == "cuda-toolkit" and (toolkit := installed(name)):
            yield from nvidia_requirements(toolkit, tuple(requirement.extras))
        elif name == "cuda-toolkit" or libraries.cuda_of(name):
            yield requirement


def native_files(distribution: metadata.Distribution) -> dict[Path, int | None]:
    """Returns a distribution's shared libraries, with the sizes that its RECORD gives.

    It reads RECORD itself, since Python 3.12's Distribution.files hides files that are missing.
    """
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    return {
        Path(str(distribution.locate_file(row[0]))): int(row[2]) if row[2].isdigit() else None
        for row in rows
        if len(row) == 3 and re.search(r"\.(dll|so(\.[\d.]+)?)$", row[0])
    }
