"""The rule for includes, and rebuilds through ninja."""

from pathlib import Path

import pytest

from tools import includes, native
from tools.targets import find_target


@pytest.mark.parametrize(
    ("folder", "included", "is_allowed"),
    [
        ("cpu", "math/adam.h", True),
        ("cpu/kernels", "cpu/isa.h", True),
        ("math", "cpu/isa.h", False),
        ("cpu", "cuda/gpu.h", False),
        ("core", "../api/status.h", False),
        ("unlisted", "core/error.h", False),
    ],
)
def test_includes_run_one_way(tmp_path, folder, included, is_allowed):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "a.h").write_text(f'#include "{included}"\n')
    assert (includes.against_the_layers(tmp_path) == []) == is_allowed


def test_a_header_rebuilds_only_the_files_that_include_it(tmp_path, monkeypatch):
    root = tmp_path / "a $checkout é"
    (root / native.EXPORTS).parent.mkdir(parents=True)
    files = {native.EXPORTS: "", "a.h": "", "a.cpp": '#include "a.h"\n', "b.cpp": "int b;\n"}
    for name, text in files.items():
        (root / name).write_text(text)
    monkeypatch.setattr(native.ninja_build, "ROOT", root)
    compiler = native.zig(find_target(), root / "build")

    def build():
        compiler.link("both", [native.Unit(Path(f"{name}.cpp")) for name in "ab"], "-shared")
        return {name: (compiler.folder / f"{name}.o").stat().st_mtime_ns for name in "ab"}

    first = build()
    assert build() == first
    (root / "a.h").write_text("int a;\n")
    assert [name for name, time in build().items() if time != first[name]] == ["a"]
    (root / "a.h").write_text("not C++\n")
    with pytest.raises(SystemExit, match=r"a\.h:1"):
        build()
