"""Fixes to DeepSpeed's optional features: Muon, ZenFlow, activation checkpointing and export."""
