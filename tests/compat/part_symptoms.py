"""Symptom checks of the fixes to the parts around the engine."""

CHECKS = ()
