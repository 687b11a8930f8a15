"""Tells PyInstaller to pack DeepSpeed and our runtime whole, and as source files.

Both import modules by name, and read their own source and the files beside it.
"""

from __future__ import annotations

from pathlib import Path

from PyInstaller.utils.hooks import copy_metadata, get_package_paths

_PACKAGES = ("deepspeed", "_deepwheel")

module_collection_mode = dict.fromkeys(_PACKAGES, "py")
hiddenimports: list[str] = []
binaries: list[tuple[str, str]] = []
datas = copy_metadata("deepspeed")  # transformers and accelerate look for it.

# PyInstaller's own search would import each package, which takes minutes, and some need triton.
for site, folder in map(get_package_paths, _PACKAGES):
    for path in Path(folder).rglob("*"):
        name = path.relative_to(site)
        if not path.is_file() or {"__pycache__", "packing"} & {*name.parts}:
            continue
        (binaries if path.suffix in (".dll", ".so") else datas).append(
            (str(path), str(name.parent))
        )
        if path.suffix == ".py":
            hiddenimports.append(".".join(name.with_suffix("").parts).removesuffix(".__init__"))
