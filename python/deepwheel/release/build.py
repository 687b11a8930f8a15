"""`deepwheel build`: makes a DeepSpeed wheel from an sdist and our runtime."""

from __future__ import annotations

import logging
from pathlib import Path

from . import contents, contract, wheel
from .errors import ReleaseError
from .matrix import VERSIONS
from .runtime import get_runtime
from .sdist import get_sdist

_log = logging.getLogger("deepwheel")


def build(
    version: str | None = None,
    *,
    folder: Path,
    runtime: Path | None = None,
    sdist: Path | None = None,
) -> Path:
    """Writes a DeepSpeed wheel into `folder`, and returns its path."""
    ours = get_runtime(runtime)  # First, since it needs no network.
    source = get_sdist(version, sdist)
    number = source.release.version
    if breaches := contract.breaches(number, source.files, ours.files):
        lines = "".join(f"  {each}\n" for each in breaches)
        raise ReleaseError(f"DeepSpeed {number} does not fit:\n{lines}Choose one of {VERSIONS}.")
    if not source.release.is_tried:
        _log.warning("DeepSpeed %s fits our ops and fixes, but is untried. Run ds_doctor.", number)
    return wheel.write(contents.plan(source, ours), folder)
