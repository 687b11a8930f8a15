"""Fixes to DeepSpeed's optimizer classes."""
