"""What ds_doctor says of torch's NVIDIA libraries, on installs that are made up or broken here."""

import json
import sys
import sysconfig
from pathlib import Path

import pytest

from deepwheel.runtime.doctor import nvidia

from ..support.machine import linux_only, require_x86_linux
from ..support.processes import run

pytestmark = linux_only
CUDNN, CUBLAS = "nvidia/cudnn/lib/libcudnn.so.9", "nvidia/cu13/lib/libcublas.so.13"


def install(site, name, version, files, requires=()):
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    record = "".join(f"{path},,{len(text)}\n" for path, text in files.items())
    for path, text in {
        **files,
        info / "METADATA": "\n".join(fields),
        info / "RECORD": record,
    }.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)
    return info


def install_torch(site, cuda="13.0", init=""):
    files = {
        "torch/__init__.py": init,
        "torch/version.py": f"cuda: Optional[str] = {cuda!r}\nhip = None\n",
        "torch/lib/c10.dll": "",
    }
    requires = [
        'cuda-toolkit[cublas]==13.0.2; platform_system == "Linux"',
        "nvidia-cudnn-cu13==9.19.0.56",
        'nvidia-nccl-cu13; platform_system == "Other"',
    ]
    install(site, "torch", "2.11.0", files, requires if cuda == "13.0" else [])


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A healthy install, and the only one in sight."""
    folder = tmp_path / "données"
    install_torch(folder)
    extras = ["nvidia-cublas==13.1.0.3.*; extra == 'cublas'", "nvidia-npp; extra == 'npp'"]
    install(folder, "cuda-toolkit", "13.0.2", {}, extras)
    install(folder, "nvidia-cublas", "13.1.0.3", {CUBLAS: "13"})
    install(folder, "nvidia-cudnn-cu13", "9.19.0.56", {CUDNN: "13"})
    kept = [each for each in sys.path if each != sysconfig.get_path("platlib")]
    monkeypatch.setattr(sys, "path", [str(folder), *kept])
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setattr(nvidia, "has_nvidia_driver", lambda: False)
    return folder


def findings(*capabilities, driver="13.0", images=None, error=None):
    report = {
        "platform": "linux-x86_64",
        "gpus": [{"name": "Card", "capability": each} for each in capabilities],
        "cuda_driver": driver if capabilities else None,
        "torch_images": images and images.split(),
    }
    return nvidia.findings(report, error)


def test_a_healthy_install(site):
    assert findings("8.6", images="sm_80") == findings(error="another cause") == []


def test_a_missing_package(site):
    next(site.glob("nvidia_cublas*")).rename(site / "away")
    [found] = findings(error="libcublas.so.13: cannot open")
    assert (found.remedy, found.is_fault) == ('Run: pip install "nvidia-cublas==13.1.0.3.*"', True)
    assert not findings()[0].is_fault  # torch loads, and there is no GPU.


def test_another_cuda_overwrites_a_file_and_takes_it_along(site):
    again = 'pip install --force-reinstall --no-deps "nvidia-cudnn-cu13==9.19.0.56"'
    other = install(site, "nvidia-cudnn-cu12", "9.1.0.70", {CUDNN: "twelve"})
    [fault] = [each for each in findings("8.6") if each.is_fault]
    assert fault.name == "mixed CUDA"
    assert fault.remedy == f"Run `pip uninstall nvidia-cudnn-cu12`, and then: {again}"
    other.rename(site / "away")
    (site / CUDNN).unlink()
    assert [(each.name, each.remedy) for each in findings("8.6")] == [
        ("missing package", f"Run: {again}")
    ]


def test_what_may_be_harmless_is_only_noted(site, tmp_path, monkeypatch):
    install(site, "nvidia-cublas-cu12", "12.1", {"nvidia/cublas/lib/libcublas.so.12": ""})
    (next(site.glob("nvidia_cudnn*")) / "METADATA").write_text(
        "Name: nvidia-cudnn-cu13\nVersion: 9.1"
    )
    (tmp_path / "libcublas.so.13").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", f":{(site / CUDNN).parent}:{tmp_path}:/absent")
    version, mixed, shadow = found = findings("8.6")
    assert '"nvidia-cudnn-cu13==9.19.0.56"' in version.remedy
    assert "nvidia-cublas-cu12" in mixed.detail
    assert (
        shadow.detail
        == f"{tmp_path} is on LD_LIBRARY_PATH, and has other copies of libcublas.so.13."
    )
    assert not any(each.is_fault for each in found)


@pytest.mark.parametrize(
    ("cuda", "capability", "driver", "images", "name", "build"),
    [
        (None, "8.9", "13.1", None, "CPU-only torch", "cu130"),
        (None, "8.9", "12.4", None, "CPU-only torch", "cu126"),
        (None, "12.0", "12.8", None, "CPU-only torch", "cu128"),
        ("13.0", "6.1", "13.0", "sm_75 sm_120 compute_120", "no code for GPU", "cu126"),
        ("13.0", "6.1", "13.0", None, "no code for GPU", "cu126"),
        ("12.6", "12.0", "13.0", "sm_50 sm_90a", "no code for GPU", "cu130"),
        ("12.6", "12.0", "13.0", "sm_50 compute_90", None, None),
        ("12.8", "8.9", "12.2", "sm_86", None, None),
        ("13.0", "8.6", "12.9", "sm_86", "old driver", "cu126"),
    ],
)
def test_torch_beside_the_card_and_driver(site, cuda, capability, driver, images, name, build):
    install_torch(site, cuda)
    found = findings(capability, driver=driver, images=images)
    found = [
        (each.name, each.remedy.rpartition("/")[2]) for each in found if each.name != "mixed CUDA"
    ]
    assert found == ([(name, build)] if name else [])


def test_torchaudio_is_kept_in_step(site):
    install_torch(site, None)
    install(site, "torchaudio", "2.11.0", {}, ["torch==2.11.0"])
    [found] = findings("8.6")
    assert found.remedy.count("pip install torch torchaudio --") == 2
    install(site, "torchvision", "0.23.0", {}, ["torch==2.8.0", "pillow"])
    [found] = findings()
    assert (found.name, found.is_fault) == ("companion", False)
    assert found.remedy.endswith('pip install "torch==2.11.0" "torchvision"')


def test_an_old_second_card_is_no_fault(site):
    assert [each.is_fault for each in findings("8.6", "6.1", images="sm_86")] == [False]


@pytest.mark.parametrize(("code", "words"), [(4551, "Smart App Control"), (225, "antivirus")])
def test_a_dll_that_windows_blocks(tmp_path, code, words):
    install_torch(tmp_path, None, f"raise OSError('[WinError {code}] Error loading c10.dll')")
    (tmp_path / "torch/lib/c10.dll").unlink()
    doctor = Path(sys.executable).with_name("ds_doctor")
    report = json.loads(run(doctor, "--json", check=False, PYTHONPATH=tmp_path).stdout)
    failed = {check["name"]: check["detail"] for check in report["checks"] if not check["ok"]}
    assert list(failed) == ["torch", "blocked DLL", "missing file"]
    assert words in failed["blocked DLL"]


def test_the_real_torch_without_its_nvshmem(tmp_path):
    require_x86_linux()
    real, site = Path(sysconfig.get_path("platlib")), tmp_path / "site"
    (site / "nvidia").mkdir(parents=True)
    for path in (*real.iterdir(), *real.glob("nvidia/*")):
        if "nvshmem" not in path.name and path.name not in ("nvidia", "torch"):
            (site / path.relative_to(real)).symlink_to(path)
    run("cp", "-rs", real / "torch", site)  # The loader takes $ORIGIN from real folders.
    hide = tmp_path / "sitecustomize.py"
    hide.write_text(f"import sys; sys.path[sys.path.index({str(real)!r})] = {str(site)!r}")
    result = run(real.parents[2] / "bin/ds_doctor", check=False, PYTHONPATH=tmp_path)
    assert result.returncode == 1
    assert "libnvshmem_host.so.3" in result.stdout
    assert 'Remedy: Run: pip install "nvidia-nvshmem-cu13==' in result.stdout
