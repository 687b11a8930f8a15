"""Symptom checks of the fixes to configs."""

CHECKS = ()
