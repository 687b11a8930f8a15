"""Symptom checks of the fixes to optional features and tools."""

CHECKS = ()
