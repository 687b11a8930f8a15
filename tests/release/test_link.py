"""Tests `deepwheel link`."""

import posixpath
import random
import re
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.metadata import Metadata

from deepwheel import cli
from deepwheel.release import link_plan
from deepwheel.release.binaries import Binary
from deepwheel.release.link import link

from ..support.machine import linux_only, require_program, require_x86_linux
from ..support.processes import run
from .made_up import ARM, WINDOWS, compile_library, library_needing, wheel_of

pytestmark = linux_only
SITE = Path(sysconfig.get_path("platlib"))
ON_LINUX = '; platform_system == "Linux"'


def read(wheel, member):
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(member)


def requirements(wheel):
    metadata = Metadata.from_email(read(wheel, "demo-1.0.dist-info/METADATA"), validate=True)
    return list(map(str, metadata.requires_dist or []))


def names(wheel):
    return [re.match(r"[\w-]+", each)[0] for each in requirements(wheel)]


def search_path(wheel, member):
    """As binutils reads it."""
    path = wheel.with_name("unpacked")
    path.write_bytes(read(wheel, member))
    tags = run(require_program("readelf"), "-d", path, LC_ALL="C").stdout
    path.unlink()
    return re.findall(r"\((R\w*PATH)\).*\[(.*)\]", tags)


@pytest.fixture
def linked(tmp_path, output):
    """Also checks that the input is unchanged, and that a second run changes nothing more."""

    def attempt(files, cuda=12, **options):
        source = wheel_of(tmp_path, files, **options)
        before = source.read_bytes()
        result, _ = link(source, cuda=cuda, folder=output)
        again, plan = link(result, cuda=cuda, folder=tmp_path / "again")  # It checks the RECORD.
        assert (source.read_bytes(), again.read_bytes()) == (before, result.read_bytes())
        assert (plan.requirements, plan.search_paths) == ([], {})
        return result

    return attempt


@pytest.fixture
def link_fails(tmp_path, output, refused):
    def attempt(files, cuda=12, **options):
        return refused("link", wheel_of(tmp_path, files, **options), "--cuda", cuda, "-o", output)

    return attempt


@pytest.mark.parametrize(("cuda", "pins"), [(11, []), (12, ["nvidia-nvshmem-cu12==3.4.5"])])
@pytest.mark.slow(group="packaging")
def test_the_real_nvshmem_loads_only_after_linking(tmp_path, output, cuda, pins):
    require_x86_linux()
    source = (
        "void nvshmemx_vendor_get_version_info(int*, int*, int*);"
        "int major(void) { int a, b, c; nvshmemx_vendor_get_version_info(&a, &b, &c); return a; }"
    )
    real = tmp_path / "nvshmem.so"
    real.symlink_to(SITE / "nvidia/nvshmem/lib/libnvshmem_host.so.3")
    user = compile_library(tmp_path / "user.so", source, real, "-fno-stack-protector")
    loader = b"import ctypes; print(ctypes.CDLL(__path__[0] + '/a/b/user.so').major())"
    wheel = wheel_of(tmp_path, {"demo/__init__.py": loader, "demo/a/b/user.so": user.read_bytes()})
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    pip = (sys.executable, "-m", "pip", "--python", python)

    run(*pip, "install", wheel, *pins)
    before = run(python, "-c", "import demo", check=False, LD_LIBRARY_PATH="")
    assert "libnvshmem_host.so.3: cannot open" in before.stderr
    run(*pip, "uninstall", "-y", "demo")
    assert cli.main(["link", str(wheel), "--cuda", str(cuda), "-o", str(output)]) == 0
    run(*pip, "install", output / wheel.name, *pins)
    assert run(python, "-c", "import demo", LD_LIBRARY_PATH="").stdout == "3\n"


@pytest.mark.parametrize(
    ("member", "up"),
    [
        ("top.so", ""),
        ("demo/é 模型/x/_C.cpython-311-x86_64-linux-gnu.so", "../../../"),
        ("demo/bin/program", "../../"),
        ("demo-1.0.data/platlib/demo/a.so", "../"),
        ("demo-1.0.data/purelib/a.so", ""),
    ],
)
def test_the_path_fits_the_depth(linked, member, up):
    wheel = linked({member: library_needing("libcublas.so.12", "libcuda.so.1", "libcurl.so.4")})
    assert search_path(wheel, member) == [("RPATH", f"$ORIGIN/{up}nvidia/cublas/lib")]
    assert names(wheel) == ["nvidia-cublas-cu12"]


def test_any_depth_leads_to_the_folder():
    chance, binary = random.Random(0), Binary("Linux", True, ("libcufft.so.12",))
    for _ in range(100):
        place = "/".join(
            [*chance.choices(["a", "nvidia", "b.data"], k=chance.randrange(6)), "x.so"]
        )
        member = f"demo-1.0.data/{chance.choice(['purelib', 'platlib'])}/{place}"
        [path] = link_plan.plan({member: binary}, [member], [], 13).search_paths[member]
        origin = posixpath.dirname(f"/site/{place}")
        assert posixpath.normpath(path.replace("$ORIGIN", origin)) == "/site/nvidia/cu13/lib"


def test_an_earlier_path_and_all_else_stay(linked, tmp_path):
    library = tmp_path / "user.so"
    library.write_bytes(library_needing("libcudart.so.13", "libnccl.so.2"))
    patchelf = Path(sys.executable).with_name("patchelf")
    run(patchelf, "--set-rpath", "/usr/local/cuda/lib64:$ORIGIN", library)
    others = {"demo/plain.so": library_needing(), "demo/MZ.txt": b"MZ is not always a program"}
    files = {"demo/a.so": library.read_bytes(), "demo-1.0.data/scripts/run": b"#!/bin/sh", **others}
    wheel = linked(files, cuda="cu130", fields="Requires-Dist: torch\n\nVersion: a description")
    ours = "$ORIGIN/../nvidia/cu13/lib:$ORIGIN/../nvidia/nccl/lib"
    assert search_path(wheel, "demo/a.so") == [("RPATH", f"{ours}:/usr/local/cuda/lib64:$ORIGIN")]
    assert names(wheel) == ["nvidia-cuda-runtime", "nvidia-nccl-cu13", "torch"]
    assert {name: read(wheel, name) for name in others} == others
    with zipfile.ZipFile(wheel) as archive:
        assert archive.getinfo("demo-1.0.data/scripts/run").external_attr >> 16 & 0o777 == 0o755


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_requirements_have_markers_whatever_the_line_ends(linked, newline):
    text = newline.join(["Metadata-Version: 2.1", "Name: demo", "Version: 1.0", "", "Words."])
    library = library_needing("libcudnn.so.8", "libnvshmem_host.so.3")
    wheel = linked({"a.so": library, "demo-1.0.dist-info/METADATA": text.encode()})
    assert read(wheel, "demo-1.0.dist-info/METADATA").decode().split(newline)[3:] == [
        f'Requires-Dist: nvidia-cudnn-cu12>=8,<9{ON_LINUX} and platform_machine == "x86_64"',
        f"Requires-Dist: nvidia-nvshmem-cu12>=3,<4{ON_LINUX}",
        *("", "Words."),
    ]


@pytest.mark.parametrize(
    ("declared", "count"),
    [
        ("NVIDIA_cublas_cu12==12.1.3.1", 1),
        ("nvidia-cublas-cu12; sys_platform == 'linux'", 1),
        ("nvidia-cublas-cu12; extra == 'gpu'", 2),
        ("nvidia-cublas-cu12; os_name == 'nt'", 2),
    ],
)
def test_the_wheels_own_requirement_counts(linked, declared, count):
    files = {"a.so": library_needing("libcublas.so.12")}
    assert len(names(linked(files, fields=f"Requires-Dist: {declared}\n"))) == count


def test_bundled_libraries_and_the_drivers_are_left_alone(linked, tmp_path):
    needs = ("libcudart-0f1e2d3c.so.12", "libcublas.so.11", "libcuda.so.1", "libnvidia-ml.so.1")
    bundled = {f"demo.libs/{name}": library_needing() for name in needs[:2]}
    wheel = linked({"demo/a.so": library_needing(*needs), **bundled})
    assert wheel.read_bytes() == (tmp_path / wheel.name).read_bytes()


def test_arm_gets_only_what_exists_for_it(linked):
    wheel = linked({"a.so": library_needing("libcublas.so.11", "libnccl.so.2", target=ARM)}, 11)
    assert names(wheel) == ["nvidia-cublas-cu11"]
    assert search_path(wheel, "a.so") == [("RPATH", "$ORIGIN/nvidia/cublas/lib")]


def test_windows_is_told_what_to_do(linked, tmp_path, output, capsys):
    needs = ("CUBLAS64_12.dll", "nvcuda.dll", "nvToolsExt64_1.dll")
    files = {"demo/_C.pyd": library_needing(*needs, target=WINDOWS)}
    wheel = linked(files)
    assert read(wheel, "demo/_C.pyd") == files["demo/_C.pyd"]
    assert names(wheel) == ["nvidia-cublas-cu12"]
    assert requirements(wheel)[0].endswith('platform_system == "Windows"')
    assert cli.main(["link", str(tmp_path / wheel.name), "--cuda", "12.8", "-o", str(output)]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{wheel}\n"
    assert re.search(r"os\.add_dll_directory.* nvidia/cublas/bin", printed.err)
    assert "can supply nvToolsExt64_1.dll" in printed.err


@pytest.mark.parametrize(
    ("needed", "message"),
    [
        ("libcublas.so.11", "from CUDA 11, not 12"),
        ("libcufft.so.12", "from CUDA 13, not 12"),  # Its number is not CUDA's.
        ("libcublas.so.10", "knows no package"),
        ("libnvinfer.so.10", "knows no package"),
        ("libcudart-0f1e2d3c.so.12", "knows no package"),
    ],
)
def test_a_library_that_does_not_fit(link_fails, needed, message):
    said = link_fails({"demo/a.so": library_needing(needed)})
    assert all(each in said for each in ("demo/a.so", needed, message))


def test_other_refusals(link_fails, refused, tmp_path):
    library = library_needing("libnccl.so.2")
    other = "Requires-Dist: nvidia-nccl-cu12\nRequires-Dist: nvidia-cudnn-cu13\n"
    assert "for CUDA 13, not 12" in link_fails({"a.so": library}, fields=other)
    assert "outside site-packages" in link_fails({"demo-1.0.data/scripts/a": library})
    assert "not a whole library" in link_fails({"a.so": library[:100]})
    assert "bad requirement" in link_fails({"a.so": library}, fields="Requires-Dist: a b c\n")
    for typed in ("10", "14", "twelve", "1"):
        assert "one of 11, 12, 13" in link_fails({}, cuda=typed)
    wheel = wheel_of(tmp_path, {"a.so": library})
    assert "would replace" in refused("link", wheel, "--cuda", 12, "-o", tmp_path)
