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
from dataclasses import dataclass
from pathlib import Path

TOTAL_SECONDS = 570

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


def plan(folder: Path, has_gpu: bool) -> list[Step]:
    python, site = sys.executable, folder / "site"
    missing = [name for name, module in CARRIED.items() if not importlib.util.find_spec(module)]
    pip = [python, "-m", "pip", "install", "-q", "--no-index", "--find-links", "wheels"]
    [wheel] = folder.glob("wheels/deepspeed-*.whl")
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    place = "cuda" if has_gpu else "fused and not cuda and not emulator"
    cases = ["tests/optimizers", "-k", place]
    sanitizer = shutil.which("compute-sanitizer") if has_gpu else None
    # Without torch's cache each tensor is its own allocation, so an overrun leaves it.
    sanitized = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer or ""]
    sanitized += ["--error-exitcode", "1", "--report-api-errors", "no"]
    steps_alone = ["tests/optimizers/test_steps.py", "-k", "cuda and newest"]
    hardware = "tests/gpu/test_on_hardware.py"
    on_the_cpu = ["tests/training/test_engine.py", "-k", "not two_ranks"]
    [stock] = folder.glob("deepspeed-*")
    return [
        Step(
            "requirements",
            60,
            [*pip, "--target", str(site), *missing],
            "" if missing else "none missing",
        ),
        Step("install", 60, [*pip, "--no-deps", "--target", str(folder / "ours"), str(wheel)]),
        Step("doctor", 90, [python, str(folder / "ours/bin/ds_doctor")]),
        Step("cases", 120, [*pytest, *cases]),
        Step("streams and graphs", 90, [*pytest, hardware, "-k", "not training"]),
        Step(
            "training", 180, [*pytest, *([hardware, "-k", "training"] if has_gpu else on_the_cpu)]
        ),
        Step("benchmarks", 90, [python, "-m", "bench.gpu"]),
        Step(
            "compute-sanitizer",
            120,
            [*sanitized, *pytest, *steps_alone],
            "" if sanitizer else "it needs a GPU and compute-sanitizer on PATH",
        ),
        Step(
            "beside stock",
            180,
            [python, "-m", "bench.gpu", "--stock", str(stock)],
            "" if shutil.which("nvcc") or not has_gpu else "there is no nvcc on PATH",
        ),
    ]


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
    report, deadline = parser.parse_args().report, time.monotonic() + TOTAL_SECONDS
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
        for step in plan(folder, has_gpu):
            start = time.monotonic()
            verdict, output = carry_out(step, folder, deadline - start)
            summary.append(f"{step.name:20}{time.monotonic() - start:4.0f} s  {verdict}")
            print(summary[-1], flush=True)
            details.append(f"\n== {step.name}\n{output}")
            # After every step, so that a machine that goes away leaves what it had.
            report.write_text("\n".join(summary + details), encoding="utf-8")
    print(f"{summary[0]}. The report is in {report}")
    return 1 if any("FAILED" in line for line in summary) else 0


if __name__ == "__main__":
    sys.exit(main())
