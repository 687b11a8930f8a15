"""Symptom checks of the fixes to the parts around the engine."""

from ..parts import fragments, inputs, pipeline, schedules, zero3

CHECKS = (*fragments.CHECKS, *inputs.CHECKS, *pipeline.CHECKS, *schedules.CHECKS, *zero3.CHECKS)
