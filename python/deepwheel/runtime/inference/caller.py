"""Warnings that point at the user's own line, however many wrappers lie between."""

from __future__ import annotations

import sys
import traceback
import warnings

_LIBRARIES = {"_deepwheel", "deepwheel", "deepspeed", "transformers", "peft", "torch", "contextlib"}


def warn_caller(message: str) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (each.f_globals.get("__name__", "").partition(".")[0] for each in frames)
    level = next((index for index, name in enumerate(packages, 1) if name not in _LIBRARIES), 1)
    warnings.warn(message, stacklevel=level)
