"""Checks torch's version at import, since torch may have been changed after pip checked it."""

from __future__ import annotations

OLDEST_TORCH = "2.1"


def require_torch() -> None:
    import torch

    if torch.__version__ < OLDEST_TORCH:
        raise RuntimeError(
            f"This DeepSpeed needs torch {OLDEST_TORCH} or later, but {torch.__version__} is "
            'installed. Run: pip install --upgrade "torch>=2.3". Name torchaudio and torchvision '
            "after it if you have them, since each works only with its own torch."
        )
