"""Fixes that give DeepSpeed our ops, and list them in its reports."""
