"""The cubins and PTX, and what a source build selects."""

import io
import json
import re
import struct
import sys
import zipfile

import pytest
from elftools.elf.elffile import ELFFile

from tools import device_code, selection
from tools.targets import LINUX_ARM

from ..support import emulator
from ..support.processes import in_fresh_process, run

ARM_IMAGES = [
    pytest.param(each, marks=pytest.mark.slow(group="arm")) for each in LINUX_ARM.own_images
]
KPARAM_INFO = b"\x04\x17\x0c\x00"  # the tag and length of a parameter's record in .nv.info


def sizes_in_the_emulator(kernels):
    return {name: emulator.load().emulator_argument_bytes(name.encode()) for name in kernels}


@pytest.fixture(scope="module")
def host_sizes():
    kernels = [
        name for module in device_code.modules() for name in device_code.kernel_names(module)
    ]
    return in_fresh_process(sizes_in_the_emulator, kernels, EMULATOR=emulator.path())


def read_cubin(code):
    """Its architecture, and each kernel's parameters as (offset, size)."""
    elf = ELFFile(io.BytesIO(code))
    shift = 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else 0
    kernels = {}
    for section in elf.iter_sections():
        if section.name.startswith(".nv.info.") and KPARAM_INFO in section.data():
            records = section.data().split(KPARAM_INFO)[1:]
            fields = (struct.unpack_from("<IHHI", record) for record in records)
            kernels[section.name[9:]] = [(offset, word >> 18) for _, _, offset, word in fields]
    return elf["e_flags"] >> shift & 0xFF, kernels


def read_ptx(code):
    text = code.decode()
    assert text.endswith("\0")
    assert ".local" not in text, "The arguments are copied to each thread's own memory."
    entries = re.findall(r"\.entry (\w+)\(\s*\.param \.align 8 \.b8 \w+\[(\d+)\]\s*\)", text)
    architecture = int(re.search(r"\.target sm_(\d+)", text)[1])
    return architecture, {name: [(0, int(size))] for name, size in entries}


@pytest.mark.parametrize("image", [*selection.DEFAULT_IMAGES, *ARM_IMAGES])
@pytest.mark.parametrize("module", device_code.modules(), ids=lambda module: module.stem)
def test_an_image_has_its_architecture_and_its_launchers_layout(module, image, host_sizes):
    read = read_cubin if image.startswith("sm_") else read_ptx
    architecture, kernels = read(device_code.compiled(module, image))
    assert architecture == int(image.partition("_")[2])
    assert kernels == {name: [(0, host_sizes[name])] for name in device_code.kernel_names(module)}
    assert max(host_sizes.values()) <= 4096


@pytest.mark.parametrize(
    ("typed", "images"),
    [
        ("8.6", "sm_80"),
        ("12.0 6.1", "sm_60 sm_120"),
        ('"7.5;8.9+PTX; 9.0a"', "sm_75 sm_80 sm_90 compute_80"),
        ("Ada", "sm_80 compute_80"),
        ("maxwell;Pascal", "sm_60 compute_60"),
        ("Volta+Tegra,Blackwell+Tegra", "sm_72 compute_100"),
        ("8.7", "sm_87"),
        ("6.2 8.7+PTX 8.9 10.1", "sm_62 sm_80 sm_87 sm_101 compute_87"),
        ("Blackwell", "sm_100 sm_120 compute_120"),
        (" ", " ".join(selection.DEFAULT_IMAGES)),
        ("native", " ".join(selection.DEFAULT_IMAGES)),
    ],
)
def test_the_architecture_list(typed, images):
    assert selection.images(typed) == images.split()


@pytest.mark.parametrize(("typed", "message"), [("86", "'86'"), ("Adda", "'Adda'"), ("5.2", "6.0")])
def test_a_bad_architecture_list(typed, message):
    with pytest.raises(SystemExit, match=message):
        selection.images(typed)


@pytest.mark.slow(group="packaging")
def test_a_narrowed_build(tmp_path):
    variables = {"TORCH_CUDA_ARCH_LIST": "8.6", "DS_BUILD_FUSED_LAMB": "0"}
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, **variables)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    program = (
        "import json; from deepwheel.runtime import ops; from deepwheel.runtime.native import gpus;"
        "print(json.dumps([list(ops.SUPPLIED), gpus.cuda_images()]))"
    )
    ops, images = json.loads(run(sys.executable, "-c", program, PYTHONPATH=tmp_path).stdout)
    assert ("fused_adam" in ops, "fused_lamb" in ops, images) == (True, False, ["sm_80"])
    [library] = tmp_path.glob("deepwheel/runtime/native/*deepwheel.*")
    lamb, adam = (device_code.KERNELS / f"fused_{name}.cu" for name in ("lamb", "adam"))
    assert device_code.compiled(adam, "sm_80") in library.read_bytes()
    assert device_code.compiled(lamb, "sm_80") not in library.read_bytes()
