"""Chooses the official PyTorch build that fits a GPU, and gives the command that installs it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA major
INDEX = "https://download.pytorch.org/whl/"
COMPANIONS = ("torchaudio", "torchvision", "torchcodec")  # Each works only with its own torch.


@dataclass(frozen=True, eq=False)
class TorchBuild:
    name: str
    cuda: int | None
    cubins: Mapping[str, tuple[int, ...]]  # by platform, as in all releases of that build
    oldest_python: str = "3.9"

    def commands(
        self, installer: str, names: Sequence[str] = ("torch", *COMPANIONS[:2])
    ) -> list[str]:
        """Returns commands that replace these packages, even later ones, by the build's newest.

        pip's --force-reinstall would also replace all that they need, such as an app's numpy. So it
        takes them alone, and a second command adds what they lack and brings them into step.
        """
        install, index = (
            f"{install_words(installer)} {' '.join(names)}",
            f"--index-url {INDEX}{self.name}",
        )
        if installer == "pip":
            return [f"{install} --force-reinstall --no-deps {index}", f"{install} {index}"]
        return [" ".join((install, *(f"--reinstall-package {each}" for each in names), index))]


def install_words(installer: str) -> str:
    return {"pip": "pip install", "uv": "uv pip install"}[installer]


def _on_x86(*cubins: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(("linux-x86_64", "win-amd64"), cubins)


CPU = TorchBuild("cpu", None, {})
# The best first. cu126 ends with torch 2.14, and cu128 with 2.11.
CUDA_BUILDS = (
    TorchBuild(
        "cu130",
        13,
        {**_on_x86(75, 80, 86, 90, 100, 120), "linux-aarch64": (80, 90, 100, 110, 120)},
        "3.10",
    ),
    TorchBuild("cu126", 12, {**_on_x86(50, 60, 70, 75, 80, 86, 90), "linux-aarch64": (90,)}),
    TorchBuild("cu128", 12, {**_on_x86(75, 80, 86, 90, 100, 120), "linux-aarch64": (100, 120)}),
)


def runs_on(capability: int, cubins: Iterable[int], ptx: Iterable[int] = ()) -> bool:
    """Whether a GPU can run any of these cubins or PTX versions. Compute capability 8.6 is 86."""
    return any(each // 10 == capability // 10 and each <= capability for each in cubins) or any(
        each <= capability for each in ptx
    )


def fitting(platform: str, capability: int, driver_cuda: int | None = None) -> TorchBuild | None:
    """Returns the best CUDA build of torch for this platform, GPU and driver, if there is one."""
    for build in CUDA_BUILDS:
        is_too_new = driver_cuda is not None and (build.cuda or 0) > driver_cuda
        if runs_on(capability, build.cubins.get(platform, ())) and not is_too_new:
            return build
    return None
