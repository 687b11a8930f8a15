"""Symptom checks of the fixes to the engine and ZeRO."""

CHECKS = ()
