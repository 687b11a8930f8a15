"""Fixes to the parts around the engine: schedules, loaders, and ZeRO's helpers."""
