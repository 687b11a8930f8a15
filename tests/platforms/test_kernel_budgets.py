"""The kernels that decide our speed keep within their registers, and use no stack."""

import functools
import io
import struct
from collections import defaultdict

import pytest
from elftools.elf.elffile import ELFFile

from tools import device_code, nvrtc, selection

from .test_device_code import ARM_IMAGES

# Registers for each thread. An SM has 65,536, so it holds five blocks at 48, four at 64, three at
# 80 and two at 128.
BUDGETS = {
    "adam_update": 64,
    "adam_update_stochastic": 80,
    "adam_update_blocks": 80,
    "lion_update": 48,
    "lamb_measure": 64,
    "lamb_update": 64,
    "map_octets": 64,
    "map_held_rows_1": 48,
    "map_held_rows_2": 64,
    "map_held_rows_3": 80,
    "map_held_rows_4": 128,
    "backward_octets": 64,
    "backward_held_rows": 128,
    "attend_heads": 128,
    **{
        f"matmul_{rows}_{format}": 128
        for rows in ("row", "rows")
        for format in ("float32", "float16", "bfloat16", "int8", "int4", "e4m3", "minifloats")
    },
}

# Attributes in .nv.info. Spills go to the stack, as do arrays that are indexed at run time.
EIATTR_MIN_STACK_SIZE, EIATTR_REGCOUNT = 0x12, 0x2F
EIFMT_SVAL = 4  # the format of an attribute whose 16-bit field is the size of what follows

MODULES = {
    kernel: module
    for module in device_code.KERNELS.glob("*.cu")
    for kernel in device_code.kernel_names(module)
}
every_cubin = pytest.mark.parametrize(
    "image", [*(f"sm_{each}" for each in selection.CUBINS), *ARM_IMAGES]
)


@functools.cache
def attributes(cubin):
    """Returns the registers and the bytes of stack, by function and then by attribute."""
    elf = ELFFile(io.BytesIO(cubin))
    symbols = elf.get_section_by_name(".symtab")
    info = io.BytesIO(elf.get_section_by_name(".nv.info").data())
    found = defaultdict(dict)
    while header := info.read(4):
        form, attribute, size = struct.unpack("<BBH", header)
        payload = info.read(size if form == EIFMT_SVAL else 0)
        if attribute in (EIATTR_MIN_STACK_SIZE, EIATTR_REGCOUNT):
            symbol, value = struct.unpack("<II", payload)
            found[symbols.get_symbol(symbol).name][attribute] = value
    return found


def check(cubin, kernel, budget):
    found = attributes(cubin)[kernel]
    registers, stack = found[EIATTR_REGCOUNT], found[EIATTR_MIN_STACK_SIZE]
    assert stack == 0, f"{kernel} has {stack} bytes of stack."
    assert registers <= budget, f"{kernel} has {registers} registers."


@every_cubin
@pytest.mark.parametrize("kernel", BUDGETS)
def test_a_kernel_is_within_its_budget(kernel, image):
    check(device_code.compiled(MODULES[kernel], image), kernel, BUDGETS[kernel])


WASTEFUL = """
// Volatile accesses keep their order, so all 72 values are live at once.
__forceinline__ void reverse(volatile float* data) {
  float values[72];
  _Pragma("unroll") for (int i = 0; i < 72; ++i) values[i] = data[i];
  _Pragma("unroll") for (int i = 0; i < 72; ++i) data[i] = values[71 - i];
}

extern "C" __global__ void roomy(float* data) { reverse(data); }
extern "C" __global__ void __launch_bounds__(1024) spilling(float* data) { reverse(data); }

extern "C" __global__ void indexing(int* data) {
  int counts[64] = {};
  for (int i = 1; i < data[0]; ++i) ++counts[data[i]];
  data[0] = counts[data[1]];
}
"""


@every_cubin
def test_the_check_finds_each_kind_of_waste(image):
    cubin = nvrtc.compile_image("wasteful.cu", {"wasteful.cu": WASTEFUL}, image, device_code.FLAGS)
    check(cubin, "roomy", 128)
    with pytest.raises(AssertionError, match=r"roomy has [789]\d registers"):
        check(cubin, "roomy", 64)
    with pytest.raises(AssertionError, match=r"spilling has \d+ bytes of stack"):
        check(cubin, "spilling", 128)
    with pytest.raises(AssertionError, match="indexing has 256 bytes of stack"):
        check(cubin, "indexing", 128)
