"""Explains why torch does not load, or cannot use the GPU. Never imports torch."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..compat.startup.probes import has_nvidia_driver
from ..native.loading import BLOCKS
from ..nvidia import libraries, torch_builds
from .torch_install import TorchInstall, find_torch, installed, native_files, nvidia_requirements

Report = dict[str, Any]


class Finding(NamedTuple):
    """A problem with the torch install, and its remedy."""

    name: str
    detail: str
    remedy: str
    is_fault: bool = True  # False if it is only a possible cause of failure


def _pip(*arguments: str) -> str:
    return "pip install " + " ".join(a if a.startswith("--") else f'"{a}"' for a in arguments)


def _reinstall(distribution: metadata.Distribution) -> str:
    pin = f"{canonicalize_name(distribution.metadata['Name'])}=={distribution.version}"
    return _pip("--force-reinstall", "--no-deps", pin)


def _others_of(cuda: int) -> list[metadata.Distribution]:
    names = sorted({each.package for each in libraries.LIBRARIES if each.cuda != cuda})
    return [found for name in names if (found := installed(name))]


def _damaged_files(package: metadata.Distribution, cuda: int) -> Iterator[Finding]:
    """Finds a package's native files that are missing or overwritten.

    Packages for two CUDA major versions can own the same file, and pip lets the last one win.
    """
    name, files = package.metadata["Name"], native_files(package)
    if gone := [path for path in files if not path.exists()]:
        detail = f"{name} is installed, but {gone[0]} is gone."
        yield Finding("missing package", detail, f"Run: {_reinstall(package)}")
    changed = {
        path for path, size in files.items() if path.exists() and path.stat().st_size != size
    }
    for other in _others_of(cuda) if changed else ():
        if shared := sorted(changed & native_files(other).keys()):
            culprit = canonicalize_name(other.metadata["Name"])
            yield Finding(
                "mixed CUDA",
                f"{culprit} has overwritten {shared[0]}, which torch needs from {name}.",
                f"Run `pip uninstall {culprit}`, and then: {_reinstall(package)}",
            )


def _packages(torch: TorchInstall, cuda: int) -> Iterator[Finding]:
    missing, unfit = [], {}
    for requirement in nvidia_requirements(torch.distribution):
        if (package := installed(requirement.name)) is None:
            missing.append(requirement)
            continue
        if not requirement.specifier.contains(package.version, prereleases=True):
            unfit[str(requirement)] = f"{requirement.name} {package.version}"
        yield from _damaged_files(package, cuda)
    if missing:
        detail = f"torch needs {', '.join(each.name for each in missing)}, which it does not have."
        yield Finding("missing package", detail, f"Run: {_pip(*map(str, missing))}")
    if unfit:
        detail = f"torch was built for other versions than {', '.join(unfit.values())}."
        yield Finding("package version", detail, f"If torch fails, run: {_pip(*unfit)}", False)
    if others := [each.metadata["Name"] for each in _others_of(cuda)]:
        yield Finding(
            "mixed CUDA",
            f"torch is for CUDA {cuda}, but these are for another: {', '.join(others)}.",
            "If nothing else needs them, uninstall them and run ds_doctor again.",
            False,
        )


def _shadowed_libraries(torch: TorchInstall) -> Iterator[Finding]:
    packages = [installed(each.name) for each in nvidia_requirements(torch.distribution)]
    own = {
        path.name: path
        for package in (torch.distribution, *packages)
        for path in (native_files(package) if package else ())
        if libraries.is_nvidias(path.name) and path.exists()
    }
    variable = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    for folder in dict.fromkeys(filter(None, os.environ.get(variable, "").split(os.pathsep))):
        copies = [
            name
            for name, path in sorted(own.items())
            if os.path.exists(Path(folder, name)) and not path.samefile(Path(folder, name))  # noqa: PTH110
        ]
        if copies:
            yield Finding(
                "shadowed library",
                f"{folder} is on {variable}, and has other copies of {', '.join(copies)}.",
                f"They can load in place of torch's. If torch fails, take it off {variable}.",
                False,
            )


def _capability(gpu: dict[str, Any]) -> int:
    return round(float(gpu["capability"]) * 10)


def _driver_cuda(report: Report) -> int | None:
    return int(report["cuda_driver"].partition(".")[0]) if report["cuda_driver"] else None


def _another_torch(report: Report) -> str:
    """Returns advice on which torch build to install for the GPU of the highest capability."""
    if not report["gpus"]:
        return "Install a CUDA build, as https://pytorch.org/get-started/locally/ says."
    where = (report["platform"], max(map(_capability, report["gpus"])))
    if build := torch_builds.fitting(*where, _driver_cuda(report)):
        names = ["torch", *filter(installed, torch_builds.COMPANIONS)]
        return "Run `{}`, and then: {}".format(*build.commands("pip", names))
    return "None of PyTorch's builds fits this card and driver."


def _has_code(report: Report, cuda: tuple[int, int], capability: int) -> bool:
    if not (images := report["torch_images"]):  # Fall back on what its CUDA version supports.
        return not ((cuda >= (13, 0) and capability < 75) or (cuda < (12, 8) and capability >= 100))
    cubins, ptx = (
        [int(match[1]) for each in images if (match := re.match(rf"{kind}_(\d+)", each))]
        for kind in ("sm", "compute")
    )
    return torch_builds.runs_on(capability, cubins, ptx)


def _fit_with_gpus(report: Report, cuda: tuple[int, int]) -> Iterator[Finding]:
    built_for = f"This torch is for CUDA {cuda[0]}.{cuda[1]}"
    if (driver := _driver_cuda(report)) and driver < cuda[0]:
        oldest = torch_builds.OLDEST_DRIVER.get(cuda[0], "the newest")
        yield Finding(
            "old driver",
            f"{built_for}, but the NVIDIA driver supports only {report['cuda_driver']}.",
            f"Update the driver to {oldest} or later, or change torch. {_another_torch(report)}",
        )
    if unfit := [gpu for gpu in report["gpus"] if not _has_code(report, cuda, _capability(gpu))]:
        cards = ", ".join(dict.fromkeys(f"{gpu['name']} ({gpu['capability']})" for gpu in unfit))
        yield Finding(
            "no code for GPU",
            f"{built_for}, and has no code for {cards}.",
            _another_torch({**report, "gpus": unfit}),
            is_fault=len(unfit) == len(report["gpus"]),
        )


def _own_files(torch: TorchInstall, error: str) -> Iterator[Finding]:
    code = re.search(r"\[WinError (\d+)\]", error)
    if code and int(code[1]) in BLOCKS:
        yield Finding("blocked DLL", *BLOCKS[int(code[1])])
    files = native_files(torch.distribution) if torch.distribution else {}
    if gone := [path for path in files if not path.exists()]:
        detail = f"{gone[0]} is gone. An antivirus program may have removed it."
        remedy = "Restore it, or install the same torch with --force-reinstall --no-deps."
        yield Finding("missing file", detail, remedy)


def _companions(torch: TorchInstall) -> Iterator[Finding]:
    """Finds torchaudio and the like where they were built for another torch."""
    version = torch.distribution.version if torch.distribution else ""
    for name in filter(installed, torch_builds.COMPANIONS if version else ()):
        package = metadata.distribution(name)
        needs = (each for each in map(Requirement, package.requires or ()) if each.name == "torch")
        labels = {each.partition("+")[2] for each in (version, package.version)} - {""}
        if len(labels) > 1 or not all(each.specifier.contains(version, True) for each in needs):
            label = version.partition("+")[2]
            index = f" --index-url {torch_builds.INDEX}{label}" * bool(label)
            install = f"{_pip(f'torch=={version}', name)}{index}"
            detail = f"{name} {package.version} was built for another torch than {version}."
            yield Finding(
                "companion", detail, f"Run `pip uninstall {name}`, and then: {install}", False
            )


def findings(report: Report, import_error: str | None) -> list[Finding]:
    """Returns the problems with the torch install.

    `report` has what the probe learned about the driver and the GPUs.
    """
    if (torch := find_torch()) is None:
        return []
    found = [] if import_error is None else list(_own_files(torch, import_error))
    found += _companions(torch)
    has_gpu = bool(report["gpus"]) or has_nvidia_driver()
    if torch.cuda:
        found += [*_packages(torch, torch.cuda[0]), *_fit_with_gpus(report, torch.cuda)]
        if import_error is not None or sys.platform != "win32":  # A toolkit on PATH is usual.
            found += _shadowed_libraries(torch)
    elif has_gpu and not torch.is_rocm:
        detail = "There is an NVIDIA driver, but this torch was built without CUDA."
        found.append(Finding("CPU-only torch", detail, _another_torch(report), False))
    if import_error is None and not has_gpu:  # Without a GPU, none of these is a fault.
        return [each._replace(is_fault=False) for each in found]
    return found
