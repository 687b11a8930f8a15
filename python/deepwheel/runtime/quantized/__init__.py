"""Weights that are stored as minifloats, on any device. Imports nothing of DeepSpeed's."""
