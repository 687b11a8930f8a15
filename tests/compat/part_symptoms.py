"""Symptom checks of the fixes to the parts around the engine."""

from ..parts import fragments, inputs, pipeline, schedules, universal, zero3

CHECKS = tuple(
    check
    for subject in (fragments, inputs, pipeline, schedules, universal, zero3)
    for check in subject.CHECKS
)
