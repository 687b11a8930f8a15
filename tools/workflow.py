"""Writes the GitHub Actions workflow from the table of releases, platforms and Pythons."""

from __future__ import annotations

import itertools
import json
from pathlib import Path

from deepwheel import __version__
from deepwheel.release.matrix import PLATFORMS, PYTHONS, RELEASES

from .matrix_rows import CHECKS
from .paths import ROOT

PATH = ROOT / ".github/workflows/release.yml"
TEMPLATE = Path(__file__).with_name("workflow.yml.in")
INDENT = " " * 10


def trials() -> list[dict[str, str]]:
    """On each platform, every release and every Python at least once."""
    count = max(len(RELEASES), len(PYTHONS))
    pairs = zip(range(count), itertools.cycle(RELEASES), itertools.cycle(reversed(PYTHONS)))
    return [
        {"runner": platform.runner, "python": python, "deepspeed": release.version}
        for (_, release, python), platform in itertools.product(pairs, PLATFORMS)
    ]


def text() -> str:
    tests = [*CHECKS["Commands"], CHECKS["Training and checkpoints"][0], *CHECKS["Disk"]]
    values = {
        "VERSION": __version__,
        "PYTHON": "3.12",
        "RUNNERS": json.dumps([each.runner for each in PLATFORMS]),
        "TRIALS": f"\n{INDENT}".join(f"- {json.dumps(each)}" for each in trials()),
        "TESTS": f"\n{INDENT}".join(f'"{each}"' for each in tests),
    }
    result = TEMPLATE.read_text(encoding="utf-8")
    for name, value in values.items():
        result = result.replace(f"@{name}@", value)
    return result


if __name__ == "__main__":
    PATH.parent.mkdir(parents=True, exist_ok=True)
    PATH.write_bytes(text().encode())
    print(PATH)
