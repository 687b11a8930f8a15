"""Fixes that let DeepSpeed import and start on any machine, with any library versions."""
