"""Runs the probe in a child process, and builds a report even if the probe crashes or hangs."""

from __future__ import annotations

import json
import platform
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from .. import __version__
from ..compat.hook import deepspeed_is_ours
from ..gaps import GAPS

TIME_LIMIT_SECONDS = 300


def _child_code() -> str:
    # A DeepSpeed wheel has its own copy of the runtime, and that is the one to examine.
    package = "_deepwheel.doctor" if deepspeed_is_ours() else __package__
    # The current folder stays off the path: a folder named deepspeed there is not the install.
    return (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"from {package}.probe import main; main(sys.argv[1])"
    )


def _run_child(log: Path, time_limit: float) -> str:
    """Runs the probe, and returns a description of how its process ended."""
    try:
        child = subprocess.run(
            [sys.executable, "-c", _child_code(), str(log)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=time_limit,
        )
    except subprocess.TimeoutExpired:
        return f"no answer within {time_limit:g} seconds"
    last_lines = child.stdout.decode(errors="replace").strip().splitlines()[-3:]
    return " ".join([f"the process ended with status {child.returncode}.", *last_lines])


def _explain_torch(
    report: dict[str, Any], import_error: str | None
) -> tuple[list[dict[str, Any]], list[str]]:
    """Diagnoses torch's NVIDIA setup. Returns the failed checks, and notes."""
    try:
        from .nvidia import findings

        found = findings(report, import_error)
    except Exception as error:  # A broken install can raise anything. Keep the rest of the report.
        return [], [f"torch's NVIDIA libraries could not be examined: {error!r}"]
    faults = [
        {"name": each.name, "ok": False, "detail": each.detail, "remedy": each.remedy}
        for each in found
        if each.is_fault
    ]
    return faults, [f"{each.detail} {each.remedy}" for each in found if not each.is_fault]


def examine(time_limit: float = TIME_LIMIT_SECONDS) -> dict[str, Any]:
    """Runs every check, and returns the report that `ds_doctor --json` prints."""
    with tempfile.TemporaryDirectory(prefix="ds_doctor-") as folder:
        log = Path(folder, "events")
        log.touch()
        ending = _run_child(log, time_limit)
        events = [json.loads(line) for line in log.read_bytes().split(b"\n")[:-1]]

    report: dict[str, Any] = {
        "deepwheel": __version__,
        "python": platform.python_version(),
        "platform": sysconfig.get_platform(),
        **dict.fromkeys(("torch", "deepspeed", "accelerator", "instruction_set")),
        **dict.fromkeys(("threads", "thread_source", "cuda_images", "cuda_driver")),
        "torch_images": None,
        "gpus": [],
        "not_supplied": [gap._asdict() for gap in GAPS],
        "notes": [],
    }
    checks: dict[str, dict[str, Any]] = {}
    for event in events:
        report.update(event.get("facts", {}))
        report["notes"] += event.get("notes", [])
        if check := event.get("check"):  # sent when it starts, and again when it ends
            checks[check["name"]] = {"ok": False, "detail": ending, **check}
    if {"finished": True} not in events and all(check["ok"] for check in checks.values()):
        remedy = "Run `python -c pass`; if that works, reinstall deepwheel."
        checks["probe"] = {"name": "probe", "ok": False, "detail": ending, "remedy": remedy}
    torch_check = checks.get("torch", {"ok": True})
    faults, remarks = _explain_torch(report, None if torch_check["ok"] else torch_check["detail"])
    report["notes"][:0] = remarks
    every_check = [*checks.values(), *faults]
    return {"ok": all(check["ok"] for check in every_check), **report, "checks": every_check}
