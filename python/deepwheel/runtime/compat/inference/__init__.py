"""Puts our inference engine behind init_inference() and the hybrid engine."""
