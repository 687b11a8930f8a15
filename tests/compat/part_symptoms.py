"""Symptom checks of the fixes to the parts around the engine."""

from ..parts import (
    autocast,
    fragments,
    inputs,
    pipeline,
    reduction,
    schedules,
    settings,
    universal,
    zero3,
)

_SUBJECTS = (
    autocast,
    fragments,
    inputs,
    pipeline,
    reduction,
    schedules,
    settings,
    universal,
    zero3,
)
CHECKS = tuple(check for subject in _SUBJECTS for check in subject.CHECKS)
