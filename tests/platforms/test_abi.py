"""The layouts and constants of native/abi.py are those that the compiler gives the headers."""

import ctypes
import enum
import re
import struct
import subprocess

import pytest

from deepwheel.runtime.native import abi
from tools import native
from tools.paths import BUILD, ROOT
from tools.targets import LINUX, TARGETS

HEADERS = "".join(path.read_text() for path in sorted(ROOT.glob("include/*.h")))
MEMBERS = {name: value for name, value in vars(abi).items() if not name.startswith("_")}


def subclasses(base):
    return [each for each in MEMBERS.values() if isinstance(each, type) and issubclass(each, base)]


def described(layout):
    """Returns the struct's name and size, and each field as (name, offset, size, is a float)."""
    if isinstance(layout, abi.Layout):
        fields = [
            (name, layout.offset_of(name), struct.calcsize(f"={code}"), code == abi.F64)
            for name, code in layout.codes.items()
        ]
        return layout.name, layout.size, fields
    places = {name: getattr(layout, name) for name, _ in layout._fields_}
    fields = [(name, place.offset, place.size, False) for name, place in places.items()]
    return layout.name, ctypes.sizeof(layout), fields


LAYOUTS = [each for each in MEMBERS.values() if isinstance(each, abi.Layout)]
LAYOUTS += subclasses(ctypes.Structure)
CONSTANTS = {name: value for name, value in MEMBERS.items() if type(value) is int}
CONSTANTS |= {each.name: each.value for kind in subclasses(enum.IntEnum) for each in kind}


def claims(layouts, constants):
    for name, size, fields in map(described, layouts):
        yield f"sizeof({name}) == {size}"
        for field, offset, field_size, is_float in fields:
            yield f"__builtin_offsetof({name}, {field}) == {offset}"
            yield f"sizeof({name}::{field}) == {field_size}"
            yield f"__is_floating_point(decltype({name}::{field})) == {int(is_float)}"
    yield from (f"DW_{name} == {value}" for name, value in constants.items())


def compiler_errors(target, folder, layouts, constants):
    source = folder / "abi.cpp"
    lines = (f"static_assert({claim});\n" for claim in claims(layouts, constants))
    source.write_text(
        '#include "deepwheel_inference.h"\n#include "deepwheel_io.h"\n' + "".join(lines)
    )
    command = [*native.zig(target, BUILD).command, "-std=c++20", f"-I{ROOT / 'include'}"]
    result = subprocess.run([*command, "-c", source], cwd=folder, capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def test_every_struct_of_the_headers_has_a_layout():
    assert {each.name for each in LAYOUTS} == set(re.findall(r"typedef struct (\w+) \{", HEADERS))


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_compiler_agrees(target, tmp_path):
    assert compiler_errors(target, tmp_path, LAYOUTS, CONSTANTS) == ""


@pytest.mark.parametrize(
    ("layouts", "constants"),
    [
        ([abi.Layout("dw_values", type=abi.I64, data=abi.POINTER)], {}),
        ([abi.Layout("dw_values", data=abi.POINTER)], {}),
        ([abi.Layout("dw_dropout", ratio=abi.I64, seed=abi.I64)], {}),
        ([], {"SOFTMAX": 0}),
    ],
    ids=["order", "missing field", "type", "constant"],
)
def test_a_mistake_is_noticed(layouts, constants, tmp_path):
    assert "static assertion failed" in compiler_errors(LINUX, tmp_path, layouts, constants)
