"""Prints the release workflow's matrix, as lines for GITHUB_OUTPUT."""

from __future__ import annotations

import itertools
import json

from deepwheel import __version__
from deepwheel.release.matrix import PLATFORMS, PYTHONS, RELEASES

from .matrix_rows import CHECKS


def trials() -> list[dict[str, str]]:
    """Returns jobs that try every release and every Python at least once on each platform."""
    count = max(len(RELEASES), len(PYTHONS))
    pairs = zip(range(count), itertools.cycle(RELEASES), itertools.cycle(reversed(PYTHONS)))
    return [
        {"runner": platform.runner, "python": python, "deepspeed": release.version}
        for (_, release, python), platform in itertools.product(pairs, PLATFORMS)
    ]


def outputs() -> dict[str, str]:
    tests = [*CHECKS["Commands"], CHECKS["Training and checkpoints"][0], *CHECKS["Disk"]]
    return {
        "version": __version__,
        "runners": json.dumps([each.runner for each in PLATFORMS]),
        "trials": json.dumps(trials()),
        "tests": " ".join(tests),
    }


if __name__ == "__main__":
    for name, value in outputs().items():
        print(f"{name}={value}")
