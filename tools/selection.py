"""Chooses a source build's device code and ops, from TORCH_CUDA_ARCH_LIST and DS_BUILD_<OP>."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from .paths import ROOT

# A cubin also runs on later cards of its major version, so these cover desktop 6.0 to 12.x.
CUBINS = (60, 70, 75, 80, 90, 100, 120)
DEFAULT_IMAGES = (*(f"sm_{each}" for each in CUBINS), f"compute_{CUBINS[-1]}")

# Jetson TX2, Xavier, Orin and Thor. Each runs only a cubin of its own.
JETSONS = (62, 72, 87, 101)

# The names that torch accepts.
_FAMILIES = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+PTX",
}


def _images_for(entry: str) -> set[str]:
    if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+ptx)?", entry.lower())):
        raise SystemExit(
            f"TORCH_CUDA_ARCH_LIST has {entry!r}. Use entries such as 8.6, 12.0+PTX or Ada."
        )
    major, minor = int(match[1]), int(match[2])
    if (exact := 10 * major + minor) in JETSONS:
        return {f"sm_{exact}", f"compute_{exact}"} if match[3] else {f"sm_{exact}"}
    base = max((each for each in CUBINS if each <= exact), default=None)
    if base is None:
        return set()  # Lists made for torch often begin with cards older than ours.
    if base // 10 != major:
        return {f"compute_{base}"}
    return {f"sm_{base}", f"compute_{base}"} if match[3] else {f"sm_{base}"}


def images(arch_list: str | None = None, also_by_default: Sequence[str] = ()) -> list[str]:
    """Returns the images to build: cubins, then PTX, each from the oldest."""
    typed = os.environ.get("TORCH_CUDA_ARCH_LIST", "") if arch_list is None else arch_list
    words = re.findall(r"[^\s;,\"']+", typed)  # cmd.exe keeps the quotes in a variable.
    entries = [entry for word in words for entry in _FAMILIES.get(word.lower(), word).split()]
    if [word.lower() for word in words] in ([], ["native"]):
        chosen = {*DEFAULT_IMAGES, *also_by_default}
    elif not (chosen := set().union(*map(_images_for, entries))):
        raise SystemExit(f"TORCH_CUDA_ARCH_LIST is {typed!r}, but deepwheel needs 6.0 or later.")
    return sorted(chosen, key=lambda name: (name[0] == "c", int(name.partition("_")[2])))


def is_wanted(op: str) -> bool:
    name = "DS_BUILD_AIO" if op == "async_io" else f"DS_BUILD_{op.upper()}"
    value = os.environ.get(name, "").strip(" \"'")
    if value not in ("", "0", "1"):
        raise SystemExit(f"{name} is {value!r}. Set it to 0 to leave {op} out, or to 1.")
    return value != "0"


def is_narrowed() -> bool:
    """Whether the variables ask for anything but the default build."""
    return images() != list(DEFAULT_IMAGES) or bool(ops_left_out())


def ops_left_out() -> list[str]:
    modules = (ROOT / "python/deepwheel/runtime/ops").glob("*.py")
    return sorted(module.stem for module in modules if not is_wanted(module.stem))
