"""`deepwheel build`."""

from __future__ import annotations

from pathlib import Path

from . import contents, wheel
from .runtime import get_runtime
from .sdist import get_sdist


def build(
    version: str | None = None,
    *,
    folder: Path,
    runtime: Path | None = None,
    sdist: Path | None = None,
) -> Path:
    """Writes a DeepSpeed wheel into `folder`, and returns its path."""
    ours = get_runtime(runtime)  # First, since it needs no network.
    return wheel.write(contents.plan(get_sdist(version, sdist), ours), folder)
