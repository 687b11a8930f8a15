"""Entry points for the commands that DeepSpeed ships as bare scripts, which Windows cannot run."""

from __future__ import annotations

import runpy
from pathlib import Path


def _run(name: str) -> None:
    # `deepwheel build` puts DeepSpeed's scripts there, unchanged.
    runpy.run_path(str(Path(__file__).parent.parent / "scripts" / name), run_name="__main__")


def ds_elastic() -> None:
    _run("ds_elastic")


def ds_nvme_tune() -> None:
    _run("ds_nvme_tune")
