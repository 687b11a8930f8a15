"""Finds what stock DeepSpeed needs to compile its CUDA ops: nvcc, headers and libraries."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

# Stock's own sources include cuRAND and cuBLAS, and torch's headers include the other two.
HEADERS = ("curand.h", "curand_kernel.h", "cublas_v2.h", "cusparse.h", "cusolverDn.h")
LIBRARY = "libcurand.so"


@dataclass(frozen=True)
class Toolkit:
    missing: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)  # for the builds


def _first(roots: Sequence[Path], *patterns: str) -> Path | None:
    found = (path for root in roots for each in patterns for path in sorted(root.glob(each)))
    return next(found, None)


def find(search_path: str, site_folders: Sequence[Path], links: Path) -> Toolkit:
    """Looks in nvcc's toolkit, and then in the NVIDIA wheels that pip installed with torch.

    The wheels have only versioned libraries, so the linker gets a link in the folder `links`.
    """
    nvcc = shutil.which("nvcc", path=search_path)
    if not nvcc:
        return Toolkit(missing=("nvcc",))
    home = Path(nvcc).resolve().parents[1]
    missing = [] if shutil.which("c++", path=search_path) else ["c++"]
    variables, includes = {"CUDA_HOME": str(home)}, []
    for header in HEADERS:
        if _first([home], f"include/{header}", f"targets/*/include/{header}"):
            continue
        if found := _first(site_folders, f"nvidia/*/include/{header}"):
            includes.append(str(found.parent))
        else:
            missing.append(header)
    if includes:  # This variable is searched last, so the toolkit's own headers win.
        variables["CPLUS_INCLUDE_PATH"] = os.pathsep.join(dict.fromkeys(includes))
    if not _first([home], f"lib*/{LIBRARY}", f"lib/*/{LIBRARY}"):
        if found := _first(site_folders, f"nvidia/*/lib/{LIBRARY}*"):
            links.mkdir(exist_ok=True)
            (links / LIBRARY).symlink_to(found)
            variables["LIBRARY_PATH"] = str(links)
        else:
            missing.append(LIBRARY)
    return Toolkit(tuple(missing), variables)
