"""The build back end's hook: puts the native library and its licences into the wheel."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python"))

from tools import native, selection, windows_dll
from tools.paths import BUILD, ROOT
from tools.targets import Target, find_target

RUNTIME = "deepwheel/runtime"


def licences(target: Target) -> dict[str, Path]:
    zig = native.package_folder("ziglang")
    system = "mingw/COPYING" if target.is_windows else "glibc/LICENSES"
    return {
        "LICENSE": ROOT / "LICENSE",
        "NOTICE": ROOT / "NOTICE",
        "xsimd.txt": ROOT / "licenses/xsimd.txt",
        "zig.txt": zig / "LICENSE",
        f"{Path(system).parent}.txt": zig / "lib/libc" / system,
        **{
            f"{name}.txt": zig / "lib" / name / "LICENSE.TXT"
            for name in ("libcxx", "libcxxabi", "libunwind")
        },
    }


class NativeHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("An editable install would lack the native library: drop the -e.")
        target = find_target(os.environ.get("DEEPWHEEL_TARGET"))
        library = native.zig(target, BUILD).library()
        manifest = library.with_name("manifest.json")
        manifest.write_text(
            json.dumps(
                {
                    "version": self.metadata.version,
                    "platform": target.wheel_tag,
                    "left_out": selection.ops_left_out(),
                }
            )
        )
        files = {
            f"native/{library.name}": windows_dll.signed(library) if target.is_windows else library,
            manifest.name: manifest,
            **{f"licenses/{name}": path for name, path in licences(target).items()},
        }
        build_data["force_include"].update(
            {str(path): f"{RUNTIME}/{name}" for name, path in files.items()}
        )
        build_data.update(pure_python=False, tag=f"py3-none-{target.wheel_tag}")
