"""Tests and times deepwheel on this machine's GPU, and writes a report.

It needs Linux, Python 3.12, pip, torch, transformers and pytest. With no GPU it rehearses on the
CPU. The exit status is 1 after a failure, 3 if steps are left, and 4 if only a speed target was
missed.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from . import plan, toolkit
from .report import Report, say
from .runner import Runner
from .steps import Kind, Result, Verdict

GPU_BYTES_PER_JOB = 2 << 30  # a CUDA context, torch's libraries and a test's tensors
MAX_JOBS = 16


def step_numbers(text: str) -> set[int]:
    numbers: set[int] = set()
    for span in text.split(","):
        match = re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", span)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 3,7-9")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return numbers


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--report", type=Path, default="gpu-report.txt", help="default: %(default)s")
    add("--only", choices=plan.PARTS, help="run one part")
    add("--steps", type=step_numbers, help="run these steps of an earlier report, such as 3,7-9")
    add(
        "--seconds",
        type=positive,
        default=plan.DEADLINE_SECONDS,
        help="the deadline of the whole command (default: %(default)s)",
    )
    add("--step-seconds", type=positive, help="a time limit for each step, instead of its own")
    add("--jobs", type=positive, help="how many steps may run at once; timings always run alone")
    return parser


def planned(machine: plan.Machine, arguments: argparse.Namespace) -> list[Result]:
    steps = plan.select(plan.whole_plan(machine), arguments.only, arguments.steps)
    return [Result(replace(step, seconds=arguments.step_seconds or step.seconds)) for step in steps]


def check(runner: Runner, machine: plan.Machine, arguments: argparse.Namespace) -> str:
    """Prepares, plans for the machine that torch finds, and runs. Returns how the run ended."""
    report, folder = runner.report, machine.folder
    search_path = f"{os.environ.get('PATH', os.defpath)}:{folder}/site/bin:/usr/local/cuda/bin"
    variables = {
        "PATH": search_path,
        "TORCH_EXTENSIONS_DIR": str(folder / "extensions"),
        "HF_HUB_OFFLINE": "1",
    }
    count = len(plan.preparation(machine))
    runner.run(count, variables, count)
    if any(each.verdict not in (Verdict.OK, Verdict.SKIPPED) for each in report.results[:count]):
        return runner.stop_reason or "stopped, because the setup failed"

    facts = json.loads((folder / "machine.json").read_text(encoding="utf-8"))
    machine = replace(
        machine,
        has_gpu=facts["has_gpu"],
        sanitizer=shutil.which("compute-sanitizer", path=search_path),
        toolkit=toolkit.find(search_path, [*map(Path, sys.path)], folder / "links"),
    )
    jobs = min(len(os.sched_getaffinity(0)), MAX_JOBS)
    if machine.has_gpu:
        jobs = max(1, min(jobs, facts["free_gpu_bytes"] // GPU_BYTES_PER_JOB))
    jobs = arguments.jobs or jobs
    report.machine = f"{facts['description']}; {jobs} steps at a time"
    report.is_rehearsal = not machine.has_gpu
    report.results[count:] = planned(machine, arguments)[count:]
    say(report.machine if machine.has_gpu else "torch finds no GPU, so this is a rehearsal.")
    variables["PYTHONPATH"] = plan.python_path(folder)
    variables["DS_ACCELERATOR"] = "cuda" if machine.has_gpu else "cpu"
    runner.run(jobs, variables)
    return runner.stop_reason or "finished"


def main() -> int:
    parser = make_parser()
    arguments = parser.parse_args()
    if arguments.report.exists() and not arguments.report.is_file():
        parser.error(f"{arguments.report} is not a regular file")
    with (
        tempfile.TemporaryDirectory(prefix="gpu-check-") as name,
        zipfile.ZipFile(sys.argv[0]) as bundle,
    ):
        # Until torch has answered, the report lists the plan for a GPU.
        machine = plan.Machine(Path(name), bundle.namelist())
        last = len(plan.whole_plan(machine))
        if any(not 1 <= number <= last for number in arguments.steps or ()):
            parser.error(f"the steps are numbered from 1 to {last}")
        report = Report(arguments.report.resolve(), planned(machine, arguments), sys.argv[0])
        runner = Runner(report, machine.folder, arguments.seconds)
        try:
            report.path.parent.mkdir(parents=True, exist_ok=True)
            report.write()
        except OSError as error:
            parser.error(f"cannot write the report: {error}")
        try:
            bundle.extractall(machine.folder)
            report.ending = check(runner, machine, arguments)
        except Exception as error:
            report.ending = f"stopped by an error in the check itself: {error!r}"
            raise
        finally:
            report.save()
    say(f"{report.outputs(Kind.TIMING)}\n{report.summary()}\n\nThe report is in {report.path}")
    return report.status()
