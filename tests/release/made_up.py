"""Small wheels and libraries for the tests to work on."""

import functools
import sys
import tempfile
from pathlib import Path

from deepwheel.release.metadata import wheel_metadata
from deepwheel.release.wheel import Wheel, write

from ..support.processes import run

LINUX, ARM, WINDOWS = "x86_64-linux-gnu", "aarch64-linux-gnu", "x86_64-windows-gnu"


def wheel_of(folder, files=(), *, name="demo", version="1.0", tag="py3-none-any", fields=""):
    stem = f"{name}-{version}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{fields}"
    info = {
        f"{stem}.dist-info/METADATA": metadata.encode(),
        f"{stem}.dist-info/WHEEL": wheel_metadata("py3-none-any", "0").encode(),
    }
    return write(Wheel(stem, tag, {**info, **dict(files)}), folder)


def compile_library(path, source, *more, target=LINUX):
    path.with_suffix(".c").write_text(f"{source}\nint _DllMainCRTStartup(void) {{ return 1; }}")
    soname = [] if target == WINDOWS else [f"-Wl,-soname,{path.name}"]
    zig = (sys.executable, "-m", "ziglang", "cc", "-target", target, "-O1", "-shared", "-nostdlib")
    run(*zig, *soname, path.with_suffix(".c"), *more, "-o", path)
    return path


@functools.cache
def library_needing(*names, target=LINUX):
    with tempfile.TemporaryDirectory() as folder:
        exported = "__declspec(dllexport)" if target == WINDOWS else ""
        needed = []
        for number, name in enumerate(names):
            stub = Path(folder, f"stub{number}", name if target == WINDOWS else "stub.so")
            stub.parent.mkdir()
            soname = [] if target == WINDOWS else [f"-Wl,-soname,{name}"]
            source = f"{exported} int f{number}(void) {{ return 1; }}"
            needed.append(compile_library(stub, source, *soname, target=target))
        calls = [f"f{number}()" for number in range(len(names))]
        source = "".join(f"int {each};" for each in calls)
        source += f"{exported} int sum(void) {{ return {'+'.join(['0', *calls])}; }}"
        user = Path(folder, "user.dll" if target == WINDOWS else "user.so")
        return compile_library(user, source, *needed, target=target).read_bytes()
