"""Kernel injection: transformers' own modules get a faster forward, and keep their weights.

Whatever native code cannot reproduce goes to the modules' own code, so results stay the same.
"""
