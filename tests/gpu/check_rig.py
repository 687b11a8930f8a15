"""Runs the GPU check's runner in a process of its own, on small stand-in steps."""

import os
import pickle
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from tools.gpu_check.steps import Kind, Result, Step
from tools.paths import ROOT


def script(name, code, seconds=60, kind=Kind.COMMAND, **fields):
    return Step("part", name, seconds, (sys.executable, "-c", code), kind, **fields)


def start(folder, steps, seconds=120, jobs=1):
    steps = [replace(step, number=number) for number, step in enumerate(steps, 1)]
    (folder / "plan").write_bytes(pickle.dumps((steps, seconds, jobs)))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, "-m", __name__, str(folder)]
    return subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True)


def finish(folder, steps, **options):
    """Returns the exit status and the report."""
    status = start(folder, steps, **options).wait(120)
    return status, read_report(folder)


def read_report(folder):
    path = folder / "report.txt"
    return path.read_text(encoding="utf-8") if path.exists() else ""


def verdicts(report):
    """Returns each step's verdict, by title."""
    return {
        title: verdict
        for verdict, title in re.findall(r"(?m)^ +\d+  (.+?) +\d+ s  (.+?)(?: \(.*)?$", report)
    }


def output(report, title):
    _, heading, rest = report.partition(f"\n== {title}\n")
    assert heading, report
    return rest.partition("\n== ")[0]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def main(folder):
    from tools.gpu_check.report import Report
    from tools.gpu_check.runner import Runner

    steps, seconds, jobs = pickle.loads((folder / "plan").read_bytes())
    report = Report(folder / "report.txt", [*map(Result, steps)])
    Runner(report, folder, seconds).run(jobs, {"PYTHONPATH": str(ROOT)})
    return report.status()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
