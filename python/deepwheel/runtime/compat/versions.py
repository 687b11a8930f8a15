"""Refuses, at import, what pip could not: a torch that was changed after the install."""

from __future__ import annotations

OLDEST_TORCH = "2.1"


def require_torch() -> None:
    import torch

    if torch.__version__ < OLDEST_TORCH:
        raise RuntimeError(
            f"This DeepSpeed needs torch {OLDEST_TORCH} or later, but {torch.__version__} is "
            'installed. Run: pip install --upgrade "torch>=2.3"'
        )
