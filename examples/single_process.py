"""DeepSpeed for plain `python script.py`, with no launcher. The default is ZeRO-2 offload."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import psutil
import torch

TEXT = Path(__file__).with_name("text.txt")
MAX_GRAD_NORM = 1.0


def peak_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    else:  # noqa: RET505, so that mypy sees each platform's branch alone
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def configuration(batch_size: int, adamw: dict[str, Any], **settings: Any) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": batch_size,
        "gradient_clipping": MAX_GRAD_NORM,
        "optimizer": {"type": "AdamW", "params": dict(adamw)},
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu"},
            "reduce_bucket_size": 10_000_000,
        },
        **settings,
    }


@contextmanager
def process_group() -> Iterator[None]:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    with tempfile.TemporaryDirectory() as folder:
        # Meeting through a file needs no free port.
        store = torch.distributed.FileStore(str(Path(folder, "rendezvous")), 1)
        backend = deepspeed.get_accelerator().communication_backend_name()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()


@contextmanager
def start_engine(
    model: torch.nn.Module, batch_size: int, adamw: dict[str, Any], **settings: Any
) -> Iterator[Any]:
    config = configuration(batch_size, adamw, **settings)
    with process_group():
        yield deepspeed.initialize(model=model, config=config)[0]
