"""Kernel injection: gives transformers' own modules a faster forward, and leaves them their weights.

Whatever the fast forward cannot reproduce goes to the module's own, so results stay the same.
"""
