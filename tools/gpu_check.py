"""Checks deepwheel on this machine's GPU, and writes one report. It is the bundle's __main__.py.

Needs Linux, Python 3.12, pip, torch, transformers and pytest. With no GPU it rehearses on the CPU.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PART_SECONDS = 540

# Stock DeepSpeed cannot inject into a recent transformers.
OLDER = (
    *("transformers==4.36.2", "tokenizers==0.15.2", "huggingface-hub==0.36.2"),
    *("requests", "certifi", "charset-normalizer", "idna", "urllib3"),
)

# What DeepSpeed and its stock build need besides, with the module that each provides.
CARRIED = {
    **{
        name: name for name in ("einops", "hjson", "msgpack", "ninja", "psutil", "pydantic", "tqdm")
    },
    "py-cpuinfo": "cpuinfo",
    "setuptools": "setuptools",
}


@dataclass(frozen=True)
class Step:
    name: str
    seconds: int
    command: list[str]
    skipped: str = ""  # the reason


PYTHON = sys.executable
PIP = [PYTHON, "-m", "pip", "install", "-q", "--no-index"]
PYTEST = [PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


def sanitized(has_gpu: bool, *tests: str) -> Step:
    sanitizer = shutil.which("compute-sanitizer") if has_gpu else None
    # Without torch's cache each tensor is its own allocation, so an overrun leaves it.
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer or ""]
    command += ["--error-exitcode", "1", "--report-api-errors", "no", *PYTEST, *tests]
    skipped = "" if sanitizer else "it needs a GPU and compute-sanitizer on PATH"
    return Step("compute-sanitizer", 120, command, skipped)


def beside_stock(has_gpu: bool, seconds: int, *command: str) -> Step:
    skipped = "" if shutil.which("nvcc") or not has_gpu else "there is no nvcc on PATH"
    return Step("beside stock", seconds, list(command), skipped)


def setup(folder: Path, has_gpu: bool) -> list[Step]:
    missing = [name for name, module in CARRIED.items() if not importlib.util.find_spec(module)]
    [wheel] = folder.glob("wheels/deepspeed-*.whl")
    requirements = [*PIP, "--find-links", "wheels", "--target", "site", *missing]
    return [
        Step("requirements", 60, requirements, "" if missing else "none missing"),
        Step("install", 60, [*PIP, "--no-deps", "--target", "ours", str(wheel)]),
        Step("doctor", 90, [PYTHON, str(folder / "ours/bin/ds_doctor")]),
    ]


def optimizers(folder: Path, has_gpu: bool) -> list[Step]:
    place = "cuda" if has_gpu else "fused and not cuda and not emulator"
    hardware = "tests/gpu/test_on_hardware.py"
    on_the_cpu = ["tests/training/test_engine.py", "-k", "not two_ranks"]
    bench = [PYTHON, "-m", "bench.gpu_optimizers"]
    [stock] = folder.glob("deepspeed-*")
    return [
        Step("cases", 120, [*PYTEST, "tests/optimizers", "-k", place]),
        Step("streams and graphs", 90, [*PYTEST, hardware, "-k", "not training"]),
        Step(
            "training", 180, [*PYTEST, *([hardware, "-k", "training"] if has_gpu else on_the_cpu)]
        ),
        Step("benchmarks", 90, bench),
        sanitized(has_gpu, "tests/optimizers/test_steps.py", "-k", "cuda and newest"),
        beside_stock(has_gpu, 180, *bench, "--stock", str(stock)),
    ]


def inference(folder: Path, has_gpu: bool) -> list[Step]:
    bench = [PYTHON, "-m", "bench.gpu_inference"]
    older = [*PIP, "--no-deps", "--find-links", "older-wheels", "--target", "older", *OLDER]
    path = f"PYTHONPATH={folder / 'older'}:{os.environ['PYTHONPATH']}"
    [stock] = folder.glob("deepspeed-*")
    return [
        Step(
            "cases",
            180,
            [*PYTEST, "tests/inference", "-k", "cuda" if has_gpu else "greedy and host"],
        ),
        Step("benchmarks", 120, bench),
        sanitized(has_gpu, "tests/inference/test_generation.py", "-k", "cuda and narrow"),
        Step("older transformers", 60, older),
        beside_stock(has_gpu, 300, "env", path, *bench, "--stock", str(stock)),
    ]


def quantizers(folder: Path, has_gpu: bool) -> list[Step]:
    bench = [PYTHON, "-m", "bench.gpu_quantizers"]
    [stock] = folder.glob("deepspeed-*")
    cases = "cuda" if has_gpu else "every_code and host"
    return [
        Step("cases", 150, [*PYTEST, "tests/quantization", "-k", cases]),
        Step("benchmarks", 60, bench),
        sanitized(has_gpu, "tests/quantization", "-k", "cuda and (few_rows or selected)"),
        beside_stock(has_gpu, 300, *bench, "--stock", str(stock)),
    ]


def layers(folder: Path, has_gpu: bool) -> list[Step]:
    cases = "cuda" if has_gpu else "spatial and host"
    return [
        Step("cases", 180, [*PYTEST, "tests/layers", "-k", cases]),
        Step(
            "benchmarks", 120, [PYTHON, "-m", "bench.layers"], "" if has_gpu else "it needs a GPU"
        ),
        sanitized(has_gpu, "tests/layers", "-k", "cuda and float64"),
    ]


def disk(folder: Path, has_gpu: bool) -> list[Step]:
    cases = "cuda" if has_gpu else "share_one_list"
    return [Step("cases", 150, [*PYTEST, "tests/disk", "-k", cases])]


def ranks(folder: Path, has_gpu: bool) -> list[Step]:
    cases = "cuda" if has_gpu else "opens_no_socket"
    return [Step("cases", 300, [*PYTEST, "tests/distributed", "-k", cases])]


PARTS: dict[str, Callable[[Path, bool], list[Step]]] = {
    part.__name__: part for part in (optimizers, inference, quantizers, layers, disk, ranks)
}


def carry_out(step: Step, folder: Path, seconds: float) -> tuple[str, str]:
    """Returns the verdict and the output."""
    if step.skipped:
        return f"skipped: {step.skipped}", ""
    with subprocess.Popen(
        step.command,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=max(min(seconds, step.seconds), 0))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "FAILED: out of time", process.communicate()[0]
    return "ok" if process.returncode == 0 else "FAILED", output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default="gpu-report.txt")
    parser.add_argument("--only", choices=PARTS, help="one part, which takes under 10 minutes")
    arguments = parser.parse_args()
    report, parts = arguments.report, [PARTS[arguments.only]] if arguments.only else PARTS.values()
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    has_gpu = subprocess.run(probe).returncode == 0
    summary = ["GPU check" if has_gpu else "REHEARSAL on the CPU: torch finds no GPU"]
    details = []
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        folder = Path(name)
        with zipfile.ZipFile(sys.argv[0]) as bundle:
            bundle.extractall(folder)
        with tarfile.open(folder / "stock.tar.gz") as sdist:
            sdist.extractall(folder, filter="data")
        os.environ.update(
            PYTHONPATH=f"{folder / 'ours'}:{folder / 'site'}",
            PATH=f"{os.environ['PATH']}:{folder / 'site/bin'}:/usr/local/cuda/bin",
            DS_ACCELERATOR="cuda" if has_gpu else "cpu",
            TORCH_EXTENSIONS_DIR=str(folder / "extensions"),
            HF_HUB_OFFLINE="1",
        )
        for part in (setup, *parts):
            deadline = time.monotonic() + PART_SECONDS
            for step in part(folder, has_gpu):
                start, title = time.monotonic(), f"{part.__name__}: {step.name}"
                verdict, output = carry_out(step, folder, deadline - start)
                summary.append(f"{title:32}{time.monotonic() - start:4.0f} s  {verdict}")
                print(summary[-1], flush=True)
                details.append(f"\n== {title}\n{output}")
                # After every step, so that a machine that goes away leaves what it had.
                report.write_text("\n".join(summary + details), encoding="utf-8")
    print(f"{summary[0]}. The report is in {report}")
    return 1 if any("FAILED" in line for line in summary) else 0


if __name__ == "__main__":
    sys.exit(main())
