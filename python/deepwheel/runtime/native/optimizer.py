"""One optimizer step over any number of tensors, as one native call for each device."""

from __future__ import annotations

import ctypes
import struct
from operator import attrgetter

import torch
from torch import Tensor

from . import library, rows
from .batch import Batch, Rule
from .executor import executor
from .staging import Staging

_OPTIONS = struct.Struct("=8dq")
_STEP = struct.Struct("=qQqQqQQ")

_device_of = attrgetter("device")


def _call(batch: Batch, parameters: bytes, count: int, device: torch.device) -> list[Tensor]:
    """Memory allocated here belongs to the stream that uses it, so it may be dropped at once."""
    native, options = library.library(), b"".join(_OPTIONS.pack(*each) for each in batch.options)
    ratios: list[Tensor] = []
    lamb_memory = (0, 0)
    if batch.rule is Rule.LAMB and count:
        size = native.dw_optimizer_workspace(parameters, ctypes.c_int64(count))
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
        trust = torch.empty(count, 1, dtype=torch.float32, device=device)
        ratios, lamb_memory = list(trust.unbind()), (trust.data_ptr(), workspace.data_ptr())
    step = _STEP.pack(
        batch.rule.value,
        *(library.address_of(parameters), count),
        *(library.address_of(options), len(batch.options)),
        *lamb_memory,
    )
    library.check(native.dw_optimizer_step(step, executor(device)))
    return ratios


def _run_staged(batch: Batch, staging: Staging) -> list[Tensor]:
    packed = rows.pack(batch, staging.operands, staging.copies)
    rows_on: dict[torch.device, list[int]] = {}
    for row, device in enumerate(map(_device_of, staging.operands["param"])):
        rows_on.setdefault(device, []).append(row)
    if len(rows_on) > 1:
        # A step over no values shows that each device works, before any of them changes.
        for device, chosen in rows_on.items():
            _call(batch, rows.without_values(batch, chosen), len(chosen), device)
    ratios: dict[int, Tensor] = {}
    for device, chosen in rows_on.items():
        ratios.update(zip(chosen, _call(batch, rows.pick(packed, chosen), len(chosen), device)))
    staging.write_back()
    return [ratios[row] for row in sorted(ratios)]


def run(batch: Batch) -> list[Tensor]:
    """Checks everything, then steps. Returns LAMB's trust ratios, one for each parameter."""
    if (ready := rows.pack_if_ready(batch)) is not None:
        parameters, device = ready
        return _call(batch, parameters, len(batch), device)
    with torch.no_grad():
        return _run_staged(batch, Staging(batch))
