"""Symptom checks of the fixes for Trainer and accelerate."""

CHECKS = ()
