"""The command line of `ds_doctor` and `deepwheel doctor`."""

from __future__ import annotations

import argparse
import json
from typing import Any

from . import console
from .examine import examine

SUMMARY = "check this install by running every op"

_FACTS = {
    "deepwheel": "deepwheel",
    "python": "Python",
    "platform": "platform",
    "torch": "torch",
    "deepspeed": "DeepSpeed",
    "accelerator": "accelerator",
    "instruction_set": "instruction set",
    "threads": "threads",
    "thread_source": "threads from",
}


def as_text(report: dict[str, Any]) -> str:
    lines = [f"{label:17}{report[key] or 'unknown'}" for key, label in _FACTS.items()]
    lines.append(f"{'CUDA code':17}{' '.join(report['cuda_images'] or ['none'])}")
    driver = f"supports CUDA {report['cuda_driver']}" if report["cuda_driver"] else "none in use"
    lines.append(f"{'NVIDIA driver':17}{driver}")
    for index, gpu in enumerate(report["gpus"]):
        code = f"runs {gpu['image']}" if gpu["image"] else "has no code in this build"
        lines.append(f"{f'GPU {index}':17}{gpu['name']} ({gpu['capability']}) {code}")
    lines.append("\nNot supplied:")
    for gap in report["not_supplied"]:
        lines.append(f"  {gap['op']:20}For {gap['needed_by']}. {gap['instead']}")
    lines.append("")
    for check in report["checks"]:
        lines.append(
            f"{check['name'] + ' ':24}{'ok' if check['ok'] else 'FAILED':8}{check['detail']}"
        )
        if not check["ok"]:
            lines.append(f"{'':24}Remedy: {check['remedy']}")
    lines += [f"\nNote: {note}" for note in report["notes"]]
    lines.append("\nEverything works." if report["ok"] else "\nThis install does not work.")
    return "\n".join(lines)


def run(arguments: argparse.Namespace) -> int:
    report = examine()
    console.show(json.dumps(report, indent=2) if arguments.json else as_text(report))
    return 0 if report["ok"] else 1


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the doctor's options and its handler to an argument parser."""
    parser.add_argument("--json", action="store_true", help="print the report as JSON alone")
    parser.set_defaults(run=run)


def main() -> int:
    parser = argparse.ArgumentParser(prog="ds_doctor", description=SUMMARY)
    configure(parser)
    return console.run("ds_doctor", lambda: run(parser.parse_args()))
