"""Lets the processes of one task share what they build."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from .environment import SHARED_RESULTS


def once(build: Callable[..., Path]) -> Callable[..., Path]:
    """Decorates a build, so that the first process to call it does the work and the others wait."""

    def shared(*args: Any) -> Path:
        if not (folder := os.environ.get(SHARED_RESULTS)):
            return build(*args)
        call = repr((build.__name__, args))
        result = Path(folder, hashlib.sha256(call.encode()).hexdigest())
        with FileLock(result.with_suffix(".lock")):
            if not result.exists():
                result.write_bytes(bytes(build(*args)))
            return Path(os.fsdecode(result.read_bytes()))

    return functools.wraps(build)(functools.cache(shared))
