"""The platforms that the library is built for."""

from __future__ import annotations

import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass

from deepwheel.release.matrix import PLATFORMS

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512cd", "-mavx512dq", "-mavx512bw", "-mavx512vl")
X86_SETS = {"sse2": (), "avx2": _AVX2, "avx512": _AVX512}


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    zig_triple: str
    instruction_sets: Mapping[str, tuple[str, ...]]
    own_images: tuple[str, ...] = ()  # device code for GPUs that only this platform has

    @property
    def wheel_tag(self) -> str:
        return {each.name: each.wheel_tag for each in PLATFORMS}[self.name]

    @property
    def is_windows(self) -> bool:
        return self.name.startswith("win")

    @property
    def library_name(self) -> str:
        return "deepwheel.dll" if self.is_windows else "libdeepwheel.so"


WINDOWS = Target("win-amd64", "x86_64-windows-gnu", X86_SETS)
LINUX = Target("linux-x86_64", "x86_64-linux-gnu.2.17", X86_SETS)
LINUX_ARM = Target("linux-aarch64", "aarch64-linux-gnu.2.17", {"neon": ()}, own_images=("sm_87",))
TARGETS = {target.name: target for target in (WINDOWS, LINUX, LINUX_ARM)}


def find_target(name: str | None = None) -> Target:
    """Returns the target of that name, as sysconfig spells platforms; by default this Python's."""
    name = name or sysconfig.get_platform()
    try:
        return TARGETS[name.strip().lower()]
    except KeyError:
        raise SystemExit(
            f"deepwheel cannot be built for {name}. It supports {', '.join(TARGETS)}; "
            "DEEPWHEEL_TARGET chooses one of them."
        ) from None
