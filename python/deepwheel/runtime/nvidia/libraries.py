"""A table of NVIDIA's libraries, and the pip packages and folders that hold them.

`deepwheel link`, the NVSHMEM extras and ds_doctor all derive from this table.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

CUDA_MAJORS = (11, 12, 13)
LINUX, WINDOWS = "Linux", "Windows"  # as the platform_system marker has them


@dataclass(frozen=True)
class Library:
    """One NVIDIA pip package on one system, over the range of versions that hold these files."""

    component: str
    cuda: int
    package: str
    versions: str  # As wide as the file names allow, so that any pin of torch's fits.
    system: str
    files: tuple[str, ...]  # patterns
    folders: tuple[str, ...]  # under site-packages; none if no package can supply the files
    has_arm: bool

    @property
    def marker(self) -> str:
        only_x86 = self.system == LINUX and not self.has_arm
        return (
            f'platform_system == "{self.system}"' + ' and platform_machine == "x86_64"' * only_x86
        )

    @property
    def requirement(self) -> str:
        return f"{self.package}{self.versions}; {self.marker}"

    def holds(self, file: str) -> bool:
        return any(fnmatchcase(file.lower(), pattern.lower()) for pattern in self.files)


class _Row(NamedTuple):
    cuda: int
    versions: str
    so: str | None  # what follows libSTEM.so.
    dll: str | None = None  # what follows STEM
    also: tuple[str, ...] = ()  # folders that only some versions use
    has_arm: bool = True
    has_windows_package: bool = True


def _component(name: str, stems: str, *rows: _Row, in_toolkit: bool = True) -> Iterator[Library]:
    for row in rows:
        # From CUDA 13 the toolkit's packages lose their suffix, and share one folder.
        is_shared = in_toolkit and row.cuda >= 13
        package = f"nvidia-{name}" if is_shared else f"nvidia-{name}-cu{row.cuda}"
        home = f"nvidia/cu{row.cuda}" if is_shared else f"nvidia/{name.replace('-', '_')}"
        common = (name, row.cuda, package, row.versions)
        if row.so:
            files = tuple(f"lib{stem}.so.{row.so}" for stem in stems.split())
            folders = (f"{home}/lib", *(each for each in row.also if each.endswith("/lib")))
            yield Library(*common, LINUX, files, folders, row.has_arm)
        if row.dll is not None:
            files = tuple(f"{stem}{row.dll}.dll" for stem in stems.split())
            usual = f"{home}/bin/x86_64" if is_shared else f"{home}/bin"
            folders = (usual, *(each for each in row.also if not each.endswith("/lib")))
            yield Library(*common, WINDOWS, files, folders * row.has_windows_package, False)


LIBRARIES = (
    *_component(
        "cuda-runtime",
        "cudart",
        _Row(11, ">=11,<12", "11.0", "64_110"),
        _Row(12, ">=12,<13", "12", "64_12"),
        _Row(13, ">=13,<14", "13", "64_13"),
    ),
    *_component(
        "cuda-nvrtc",
        "nvrtc",
        _Row(11, ">=11.2,<12", "11.2", "64_112_0"),
        _Row(12, ">=12,<13", "12", "64_120_0"),
        _Row(13, ">=13,<14", "13", "64_130_0"),
    ),
    *_component(
        "cuda-cupti",
        "cupti",
        _Row(11, ">=11.7,<11.8", "11.7", has_arm=False),
        # The DLL is named after its exact release, so no range of versions holds it.
        _Row(11, ">=11.8,<12", "11.8", "64_20*", has_windows_package=False),
        _Row(12, ">=12,<13", "12", "64_20*", has_windows_package=False),
        _Row(13, ">=13,<14", "13", "64_20*", has_windows_package=False),
        _Row(13, ">=13.5,<14", None, "64_13"),
    ),
    *_component(
        "cublas",
        "cublas cublasLt nvblas",
        _Row(11, ">=11,<12", "11", "64_11", also=("nvidia/cublas/lib/x64",)),
        _Row(12, ">=12,<13", "12", "64_12"),
        _Row(13, ">=13,<14", "13", "64_13"),
    ),
    *_component(
        "cufft",
        "cufft cufftw",
        _Row(11, ">=10,<11", "10", "64_10"),
        _Row(12, ">=11,<12", "11", "64_11"),
        _Row(13, ">=12,<13", "12", "64_12"),
    ),
    *_component(
        "curand", "curand", *(_Row(cuda, ">=10,<11", "10", "64_10") for cuda in CUDA_MAJORS)
    ),
    *_component(
        "cusolver",
        "cusolver cusolverMg",
        _Row(11, ">=11,<12", "11", "64_11"),
        _Row(12, ">=11,<12", "11", "64_11"),
        _Row(13, ">=12,<13", "12", "64_12"),
    ),
    *_component(
        "cusparse",
        "cusparse",
        _Row(11, ">=11,<12", "11", "64_11"),
        _Row(12, ">=12,<13", "12", "64_12"),
        _Row(13, ">=12,<13", "12", "64_12"),
    ),
    *_component(
        "nvtx",
        "nvToolsExt",
        _Row(11, ">=11,<12", "1", "64_1", has_windows_package=False),
        _Row(12, ">=12,<12.9", "1", "64_1", has_windows_package=False),
    ),
    *_component("nvtx", "nvtx3interop", _Row(12, ">=12.9,<13", "1"), _Row(13, ">=13,<14", "1")),
    *_component(
        "nvjitlink",
        "nvJitLink",
        _Row(12, ">=12,<13", "12", "_120_0"),
        _Row(13, ">=13,<14", "13", "_130_0"),
    ),
    *_component(
        "nvfatbin",
        "nvfatbin",
        _Row(12, ">=12,<13", "12", "_120_0"),
        _Row(13, ">=13,<14", "13", "_130_0"),
    ),
    *_component("cufile", "cufile", _Row(12, ">=1,<2", "0"), _Row(13, ">=1,<2", "0")),
    *_component(
        "npp", "npp*", *(_Row(n, f">={n},<{n + 1}", f"{n}", f"64_{n}") for n in CUDA_MAJORS)
    ),
    *_component(
        "nvjpeg", "nvjpeg", *(_Row(n, f">={n},<{n + 1}", f"{n}", f"64_{n}") for n in CUDA_MAJORS)
    ),
    *_component(
        "cudnn",
        "cudnn cudnn_*",
        _Row(11, ">=8,<9", "8", "64_8", has_arm=False),
        _Row(11, ">=9,<10", "9", "64_9", has_arm=False),
        _Row(12, ">=8,<9", "8", "64_8", has_arm=False),
        _Row(12, ">=9,<10", "9", "64_9"),
        _Row(13, ">=9,<10", "9", "64_9"),
        in_toolkit=False,
    ),
    *_component(
        "cusparselt",
        "cusparseLt",
        _Row(12, ">=0.6,<1", "0", "", also=("cusparselt/lib", "cusparselt/bin")),
        _Row(13, ">=0.8,<1", "0", also=("nvidia/cu13/lib",)),
        _Row(13, ">=0.8,<0.10", None, "", also=("nvidia/cu13/bin/x64",)),
        _Row(13, ">=0.10,<1", None, "_13", also=("nvidia/cu13/bin/x64",)),
        in_toolkit=False,
    ),
    *_component(
        "nccl",
        "nccl",
        *(_Row(cuda, ">=2,<3", "2", has_arm=cuda > 11) for cuda in CUDA_MAJORS),
        in_toolkit=False,
    ),
    *_component(
        "nvshmem",
        "nvshmem_host",
        *(_Row(cuda, ">=3,<4", "3", has_arm=cuda > 11) for cuda in CUDA_MAJORS),
        in_toolkit=False,
    ),
)

_DRIVER = re.compile(
    r"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-[\w-]+)\.so.*"
    r"|(nvcuda|nvml|nvapi64|nvcuvid|nvencodeapi64|nvofapi64|nvoptix)\.dll"
)
# NVIDIA libraries that the table lacks. The prefixes cu and nv would also match libcurl or libnvme.
_UNLISTED = (
    "cudla cudss culibos custatevec cudensitymat cutensor cuinj cublasmp nvcomp nvimgcodec "
    "nvinfer nvonnxparser nvparsers nvperf nvpl_ nvshmem nvtiff nvvm"
)
_STEMS = {re.split(r"\.|64|_1|\*", name.lower())[0] for each in LIBRARIES for name in each.files}
_NVIDIAS = tuple({*_UNLISTED.split(), *(stem.removeprefix("lib") for stem in _STEMS)})


def is_the_drivers(file: str) -> bool:
    """Whether this library comes with the NVIDIA driver, and so from no pip package."""
    return _DRIVER.fullmatch(file.lower()) is not None


def is_nvidias(file: str) -> bool:
    """Whether the file is named like one of NVIDIA's libraries, even one that the table lacks."""
    return file.lower().removeprefix("lib").startswith(_NVIDIAS)


def holding(file: str) -> list[Library]:
    """Returns the table's entries that hold this file. Several CUDA major versions may share it."""
    return [each for each in LIBRARIES if each.holds(file)]


def cuda_of(package: str) -> int | None:
    """Returns the CUDA major version of a package in the table. The name must be normalized."""
    return next((each.cuda for each in LIBRARIES if each.package == package), None)
