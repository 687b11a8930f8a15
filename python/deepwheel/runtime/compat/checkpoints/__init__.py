"""Saves checkpoints atomically, and loads them only if they are whole and hold no code."""
