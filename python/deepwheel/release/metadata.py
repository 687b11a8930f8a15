"""Generates the text files in a DeepSpeed wheel's .dist-info folder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from email.parser import HeaderParser
from importlib.metadata import Distribution
from typing import Any

from packaging.requirements import Requirement

from ..runtime.compat.versions import OLDEST_TORCH
from ..runtime.nvidia.libraries import LIBRARIES
from .archives import inside
from .matrix import PYTHONS
from .sdist import Sdist

_KEPT_FIELDS = ("Home-page", "Author", "Author-email", "Project-URL", "Provides-Extra")
_LAUNCHER, _REPORT = "deepspeed.launcher.runner:main", "deepspeed.env_report:cli_main"

# Scripts with code of their own, which the runtime carries and runs.
CARRIED_SCRIPTS = ("ds_elastic", "ds_nvme_tune")

# The entry point for each script in the sdist's bin folder. ds_bench is left out, since it imports
# code that the sdist lacks.
_COMMANDS = {
    **dict.fromkeys(("deepspeed", "deepspeed.pt", "ds"), _LAUNCHER),
    **dict.fromkeys(("ds_report", "dsr"), _REPORT),
    "ds_io": "deepspeed.nvme:ds_io_main",
    **{name: f"_deepwheel.compat.commands:{name}" for name in CARRIED_SCRIPTS},
}


# Replacements for some of DeepSpeed's requirements.
_REPLACEMENTS: dict[str, tuple[str, ...]] = {
    "ninja": (),  # It served only to compile ops.
    "pynvml": ("nvidia-ml-py",),  # The same module. The old name now makes torch warn.
    "torch": (f"torch>={OLDEST_TORCH}",),
}


class _EggInfo(Distribution):
    """Reads an sdist's requirements. Old sdists have them only in setuptools' egg-info format."""

    def __init__(self, sdist: Sdist) -> None:
        self._files = {**inside(sdist.files, "deepspeed.egg-info"), **sdist.files}

    def read_text(self, filename: str) -> str | None:
        return self._files[filename].decode() if filename in self._files else None

    def locate_file(self, path: Any) -> Any:
        raise FileNotFoundError(path)


def _requirements(sdist: Sdist) -> Iterator[str]:
    if b"\nimport distutils" in sdist.files["deepspeed/ops/op_builder/builder.py"]:
        yield "setuptools"  # Python 3.12 dropped distutils.
    if "deepspeed/pydantic_v1.py" in sdist.files:
        yield 'pydantic>=2.13; python_version >= "3.14"'  # Older pydantic.v1 fails on 3.14.
    for line in _EggInfo(sdist).requires or ():
        requirement = Requirement(line)
        yield from [line] if requirement.marker else _REPLACEMENTS.get(requirement.name, [line])


def _nvshmem_extras() -> Iterator[tuple[str, str]]:
    for library in LIBRARIES:
        if library.component == "nvshmem":
            extra = f"nvshmem-cu{library.cuda}"
            yield "Provides-Extra", extra
            yield "Requires-Dist", f'{library.requirement} and extra == "{extra}"'


def core_metadata(sdist: Sdist, version: str, licence_files: Iterable[str]) -> str:
    upstream = HeaderParser().parsestr(sdist.files["PKG-INFO"].decode())
    remark = "" if sdist.release.is_tried else " (an untried release)"
    fields = [
        ("Metadata-Version", "2.4"),
        ("Name", "deepspeed"),
        ("Version", version),
        ("Summary", f"DeepSpeed with deepwheel's prebuilt ops{remark}"),
        ("License", "Apache-2.0; the licence files cover the parts under other terms"),
        *(("License-File", name) for name in licence_files),
        ("Requires-Python", f">={PYTHONS[0]}"),
        *((name, value) for name, value in upstream.items() if name in _KEPT_FIELDS),
        *(("Requires-Dist", each) for each in _requirements(sdist)),
        *_nvshmem_extras(),
        ("Description-Content-Type", "text/markdown"),
    ]
    description = (
        f"DeepSpeed {sdist.release.version}, repackaged by deepwheel with ops that need no "
        "compiler. It is not a release of the DeepSpeed project. `ds_doctor` checks an install."
    )
    return "".join(f"{name}: {value}\n" for name, value in fields) + f"\n{description}\n"


def entry_points(sdist: Sdist) -> str:
    commands = {name: to for name, to in _COMMANDS.items() if f"bin/{name}" in sdist.files}
    commands["ds_doctor"] = "_deepwheel.doctor.command:main"
    scripts = "".join(f"{name} = {function}\n" for name, function in sorted(commands.items()))
    upstream = sdist.files.get("deepspeed.egg-info/entry_points.txt", b"").decode()
    packing = "[pyinstaller40]\nhook-dirs = _deepwheel.packing:hook_folders\n"
    return f"[console_scripts]\n{scripts}\n{packing}\n{upstream}"


def wheel_metadata(tag: str, generator_version: str) -> str:
    return (
        f"Wheel-Version: 1.0\nGenerator: deepwheel {generator_version}\n"
        f"Root-Is-Purelib: false\nTag: {tag}\n"
    )
