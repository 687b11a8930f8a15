"""Compiles and links C++, with zig for what ships and the system's compiler for sanitizers."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import device_code, ninja_build, selection, windows_dll
from .ninja_build import Edge
from .paths import ROOT
from .targets import Target

WARNINGS = ("-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wno-missing-field-initializers")
EXPORTS = Path("src/api/exports.map")


def package_folder(name: str) -> Path:
    """Returns a build requirement's folder, without the cost of importing it."""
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


def _device_code(target: Target) -> Unit:
    return Unit(device_code.images_source(target).relative_to(ROOT), ("-fvisibility=hidden",))


def test_units() -> list[Unit]:
    return [Unit(path) for path in sources("tests/native/*.cpp")]


def file_test_units() -> list[Unit]:
    return [Unit(path) for path in sources("tests/files/*.cpp")]


def emulator_units(*kernel_flags: str) -> list[Unit]:
    """The stand-in for NVIDIA's driver, with the kernels compiled as C++."""
    as_cpp = ("-x", "c++", "-Itests/emulator", "-include", "tests/emulator/cuda_language.h")
    return [Unit(path) for path in sources("tests/emulator/*.cpp")] + [
        Unit(path, (*as_cpp, *kernel_flags)) for path in sources("src/cuda/kernels/*.cu")
    ]


def cuda_runtime_unit() -> Unit:
    """The stand-in for the CUDA runtime, compiled against the headers of torch's real one."""
    headers = package_folder("nvidia") / "cu13/include"
    return Unit(Path("tests/cuda_runtime/runtime.cpp"), ("-isystem", str(headers)))


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    target: Target
    folder: Path
    is_zig: bool

    def _compilation(self, unit: Unit) -> Edge:
        output = self.folder / unit.object_name
        depfile = output.with_suffix(".d")
        flags = [*common_flags(), *unit.flags]
        if self.is_zig and "-mavx512f" in flags:
            flags.append("-mevex512")
        files: list[str | Path] = ["-MD", "-MF", depfile, "-c", unit.source, "-o", output]
        command = [*self.command, *flags, *files]
        return Edge(output=output, command=command, inputs=[unit.source], depfile=depfile)

    def link(self, name: str, units: Sequence[Unit], *arguments: str | Path) -> Path:
        """Compiles the units and links them. An argument that is a path is also an input."""
        output, compilations = self.folder / name, [*map(self._compilation, units)]
        objects = [each.output for each in compilations]
        link = Edge(
            output=output,
            command=[*self.command, *objects, *arguments, "-o", output],
            inputs=[*objects, EXPORTS, *(each for each in arguments if isinstance(each, Path))],
        )
        ninja_build.build(self.folder, [*compilations, link])
        return output

    def library(self) -> Path:
        name = self.target.library_name
        flags: list[str | Path] = ["-shared"]
        if self.target.is_windows:
            flags.append(windows_dll.version_resource(self.folder))
        else:
            flags += [f"-Wl,-soname,{name}", "-ldl", f"-Wl,--version-script={EXPORTS.as_posix()}"]
        # A narrowed build shares the objects, but leaves the whole library to those who use it.
        place = f"narrowed/{name}" if selection.is_narrowed() else name
        return self.link(place, [*library_units(self.target), _device_code(self.target)], *flags)

    def emulator(self) -> Path:
        """Builds the emulator under the driver's name, so that the library takes it for that."""
        if self.target.is_windows:
            return self.link("nvcuda.dll", emulator_units(), "-shared")
        # Lets tests/emulator/memory.cpp see each address that a kernel uses.
        traced = ["-Xclang", "-fsanitize-coverage-type=1"]
        traced += ["-Xclang", "-fsanitize-coverage-trace-loads"]
        traced += ["-Xclang", "-fsanitize-coverage-trace-stores"]
        units = emulator_units(*(traced if self.is_zig else []))
        return self.link("libcuda.so.1", units, "-shared", "-Wl,-soname,libcuda.so.1")

    def cuda_runtime(self) -> Path:
        beside_the_emulator = (self.emulator(), "-Wl,-rpath,$ORIGIN")
        return self.link("libruntime.so", [cuda_runtime_unit()], "-shared", *beside_the_emulator)

    def test_program(self) -> Path:
        """Builds the C++ tests, linked to the library and the emulator that lie beside them."""
        return self._program("tests", test_units(), self.library(), self.emulator())

    def file_test_program(self, *, is_standalone: bool = False) -> Path:
        """Builds the file engine's C++ tests. Standalone, they need no CPU kernel built."""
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
        return self._program("file_tests", [*units, _device_code(self.target)], "-static-libstdc++")

    def _program(self, name: str, units: list[Unit], *libraries: str | Path) -> Path:
        if self.target.is_windows:
            return self.link(f"{name}.exe", units, *libraries)
        return self.link(name, units, *libraries, "-ldl", "-Wl,-rpath,$ORIGIN")


def zig(target: Target, build: Path) -> Compiler:
    # zig builds its C++ runtime once for each set of flags, so all calls share these.
    command = (sys.executable, "-m", "ziglang", "c++", "-target", target.zig_triple)
    return Compiler((*command, "-O3", "-s", "-fPIC"), target, build / target.name, is_zig=True)


def sanitizing(program: str, target: Target, build: Path, kinds: str) -> Compiler:
    sanitizers = (f"-fsanitize={kinds}", "-fno-sanitize-recover=all")
    command = (program, "-O1", "-fno-inline", "-g1", "-fPIC", "-pthread", *sanitizers)
    return Compiler(command, target, build / f"sanitized-{kinds.partition(',')[0]}", is_zig=False)
