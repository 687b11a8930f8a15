"""Fixes to disk offload and its checkpoints."""
