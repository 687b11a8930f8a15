"""Compiles and links C++, with zig for what ships and the system's compiler for sanitizers."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from . import device_code
from .paths import BUILD, ROOT
from .targets import Target

WARNINGS = ("-Wall", "-Wextra", "-Wconversion", "-Wshadow")


def package_folder(name: str) -> Path:
    """Where a build requirement lies, without the cost of importing it."""
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        raise SystemExit(f"{name} is missing: install build-system.requires of pyproject.toml")
    return Path(next(iter(spec.submodule_search_locations)))


def common_flags() -> list[str]:
    return [
        "-std=c++20",
        "-ffp-contract=off",  # The same results wherever the compiler inlines a rule.
        "-fno-math-errno",
        *WARNINGS,
        *("-Iinclude", "-Isrc"),
        *("-isystem", str(package_folder("pythran"))),
    ]


@dataclass(frozen=True)
class Unit:
    """One compilation of one file."""

    source: Path
    flags: tuple[str, ...] = ()
    variant: str = ""

    @property
    def object_name(self) -> str:
        return "-".join((*self.source.with_suffix("").parts, self.variant)).strip("-") + ".o"


def sources(pattern: str) -> list[Path]:
    return sorted(path.relative_to(ROOT) for path in ROOT.glob(pattern))


def library_units(target: Target) -> list[Unit]:
    flags = ("-DDW_BUILDING", "-fvisibility=hidden")
    kernels = sources("src/cpu/kernels/*.cpp")
    # Baseline code comes first, since the linker keeps the first copy of an inline function.
    return [Unit(path, flags) for path in sources("src/**/*.cpp") if path not in kernels] + [
        Unit(path, (*flags, *extra), name)
        for name, extra in target.instruction_sets.items()
        for path in kernels
    ]


def _device_code() -> Unit:
    images = BUILD / "cuda/images.cpp"
    device_code.write_images(images)
    return Unit(images.relative_to(ROOT), ("-fvisibility=hidden",))


def test_units() -> list[Unit]:
    return [Unit(path) for path in sources("tests/native/*.cpp")]


def file_test_units() -> list[Unit]:
    return [Unit(path) for path in sources("tests/files/*.cpp")]


def emulator_units() -> list[Unit]:
    """The stand-in for NVIDIA's driver, with the kernels compiled as C++."""
    as_cpp = ("-x", "c++", "-Itests/emulator", "-include", "tests/emulator/cuda_language.h")
    return [Unit(path) for path in sources("tests/emulator/*.cpp")] + [
        Unit(path, as_cpp) for path in sources("src/cuda/kernels/*.cu")
    ]


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    target: Target
    folder: Path
    is_zig: bool

    def run(self, arguments: Sequence[str | Path]) -> None:
        command = [*self.command, *map(str, arguments)]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise SystemExit(f"{' '.join(command)}\n{result.stdout}{result.stderr}")

    def compile(self, units: Iterable[Unit]) -> list[Path]:
        self.folder.mkdir(parents=True, exist_ok=True)
        headers = b"".join(
            (ROOT / path).read_bytes()
            for folder in ("include", "src", "tests")
            for path in sources(f"{folder}/**/*.h")
        )

        def compile_one(unit: Unit) -> Path:
            output = self.folder / unit.object_name
            flags = [*common_flags(), *unit.flags]
            if self.is_zig and "-mavx512f" in flags:
                flags.append("-mevex512")
            inputs = repr((self.command, flags)).encode() + (ROOT / unit.source).read_bytes()
            digest, stamp = hashlib.sha256(inputs + headers).hexdigest(), output.with_suffix(".sha")
            if not (output.exists() and stamp.exists() and stamp.read_text() == digest):
                stamp.unlink(missing_ok=True)
                self.run([*flags, "-c", unit.source, "-o", output])
                stamp.write_text(digest)
            return output

        with FileLock(self.folder / "lock"), ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(compile_one, units))

    def link(self, name: str, inputs: Sequence[str | Path]) -> Path:
        """Leaves a file alone that would come out the same, since a test may be running it."""
        output, stamp = self.folder / name, self.folder / f"{name}.sha"
        with FileLock(self.folder / "lock"):
            files = [ROOT / "src/api/exports.map", *(e for e in inputs if isinstance(e, Path))]
            contents = [hashlib.sha256(each.read_bytes()).digest() for each in files]
            digest = hashlib.sha256(repr((self.command, inputs, contents)).encode()).hexdigest()
            if not (output.exists() and stamp.exists() and stamp.read_text() == digest):
                stamp.unlink(missing_ok=True)
                self.run([*inputs, "-o", output])
                stamp.write_text(digest)
        return output

    def library(self) -> Path:
        flags = ["-shared"]
        if not self.target.is_windows:
            flags += [f"-Wl,-soname,{self.target.library_name}"]
            flags += ["-ldl", "-Wl,--version-script=src/api/exports.map"]
        objects = self.compile([*library_units(self.target), _device_code()])
        return self.link(self.target.library_name, [*flags, *objects])

    def emulator(self) -> Path:
        """It has the driver's name, so once it is loaded the library takes it for the driver."""
        objects = self.compile(emulator_units())
        if self.target.is_windows:
            return self.link("nvcuda.dll", ["-shared", *objects])
        return self.link("libcuda.so.1", ["-shared", "-Wl,-soname,libcuda.so.1", *objects])

    def test_program(self) -> Path:
        """The native tests, linked to the library and the emulator that lie beside them."""
        return self._program("tests", test_units(), self.library(), self.emulator())

    def file_test_program(self, *, is_standalone: bool = False) -> Path:
        """Standalone, it holds the file engine's own sources, and needs no kernel built."""
        units = [*file_test_units(), Unit(Path("tests/native/harness.cpp"))]
        if not is_standalone:
            return self._program("file_tests", units, self.library())
        parts = (
            "io/*",
            "platform/*",
            "api/files",
            "api/status",
            "*/pages",
            "cuda/driver",
            "cuda/gpu",
        )
        wanted = {path for part in parts for path in sources(f"src/{part}.cpp")}
        units += [unit for unit in library_units(self.target) if unit.source in wanted]
        return self._program("file_tests", [*units, _device_code()], "-static-libstdc++")

    def _program(self, name: str, units: list[Unit], *libraries: str | Path) -> Path:
        inputs = [*self.compile(units), *libraries]
        if self.target.is_windows:
            return self.link(f"{name}.exe", inputs)
        return self.link(name, [*inputs, "-ldl", "-Wl,-rpath,$ORIGIN"])


def zig(target: Target, build: Path) -> Compiler:
    # zig builds its C++ runtime once for each set of flags, so all calls share these.
    command = (sys.executable, "-m", "ziglang", "c++", "-target", target.zig_triple)
    return Compiler((*command, "-O3", "-s", "-fPIC"), target, build / target.name, is_zig=True)


def sanitizing(program: str, target: Target, build: Path, kinds: str) -> Compiler:
    sanitizers = (f"-fsanitize={kinds}", "-fno-sanitize-recover=all")
    command = (program, "-O1", "-fno-inline", "-g1", "-fPIC", "-pthread", *sanitizers)
    return Compiler(command, target, build / f"sanitized-{kinds.partition(',')[0]}", is_zig=False)
