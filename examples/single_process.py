"""Helpers for the examples, which run as plain `python script.py`.

They use ZeRO-2 offload by default.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import deepspeed
import psutil
import torch

TEXT = Path(__file__).with_name("text.txt")
MAX_GRAD_NORM = 1.0


def peak_bytes() -> int:
    """Returns the peak resident memory of this process."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    else:  # noqa: RET505, so that mypy sees each platform's branch alone
        # getrusage() would count the peak of the process that started this one.
        status = Path("/proc/self/status").read_bytes()
        return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024


def configuration(batch_size: int, adamw: dict[str, Any], **settings: Any) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": batch_size,
        "gradient_clipping": MAX_GRAD_NORM,
        "optimizer": {"type": "AdamW", "params": dict(adamw)},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        **settings,
    }


def start_engine(
    model: torch.nn.Module, batch_size: int, adamw: dict[str, Any], **settings: Any
) -> Any:
    config = configuration(batch_size, adamw, **settings)
    return deepspeed.initialize(model=model, config=config)[0]
