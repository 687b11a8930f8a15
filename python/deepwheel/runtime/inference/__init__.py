"""Kernel injection: transformers' own modules get a faster forward, and keep their weights.

Whatever the fast forward cannot reproduce goes to the module's own, so results stay the same.
"""
