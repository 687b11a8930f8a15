"""One optimizer step over any number of tensors, as one native call for each device."""

from __future__ import annotations

import ctypes
from operator import attrgetter

import torch
from torch import Tensor

from .. import abi, library
from ..abi import Rule
from ..arguments import address
from ..executor import executor
from ..interrupts import deferred
from . import parameter_table
from .batch import Batch
from .tensor_checks import Staging
from .versions import mark_changed

_device_of = attrgetter("device")


def _call(batch: Batch, parameters: bytes, count: int, device: torch.device) -> list[Tensor]:
    """Runs the step on one device. Returns LAMB's trust ratios.

    The workspace is allocated on the stream that uses it, so it may be freed at once.
    """
    native = library.library()
    options = b"".join(abi.OPTIONS.pack(**each._asdict()) for each in batch.options)
    ratios: list[Tensor] = []
    trust = workspace = None
    if batch.rule is Rule.LAMB and count:
        size = native.dw_optimizer_workspace(parameters, ctypes.c_int64(count))
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
        trust = torch.empty(count, 1, dtype=torch.float32, device=device)
        ratios = list(trust.unbind())
    step = abi.STEP.pack(
        rule=batch.rule,
        parameters=library.address_of(parameters),
        parameter_count=count,
        groups=library.address_of(options),
        group_count=len(batch.options),
        trust=address(trust),
        workspace=address(workspace),
    )
    library.check(native.dw_optimizer_step(step, executor(device)))
    return ratios


def _run_staged(batch: Batch, staging: Staging) -> list[Tensor]:
    packed = parameter_table.pack(batch, staging.operands, staging.copies)
    rows_on: dict[torch.device, list[int]] = {}
    for row, device in enumerate(map(_device_of, staging.operands["param"])):
        rows_on.setdefault(device, []).append(row)
    if len(rows_on) > 1:
        # An empty step checks that each device works, before any parameter changes.
        for device, chosen in rows_on.items():
            _call(batch, parameter_table.without_values(batch, chosen), len(chosen), device)
    ratios: dict[int, Tensor] = {}
    for device, chosen in rows_on.items():
        ratios.update(
            zip(chosen, _call(batch, parameter_table.pick(packed, chosen), len(chosen), device))
        )
    staging.write_back()
    return [ratios[row] for row in sorted(ratios)]


def run(batch: Batch) -> list[Tensor]:
    """Checks everything, then steps. Returns LAMB's trust ratios, one for each parameter."""
    with deferred():
        if (ready := parameter_table.pack_if_ready(batch)) is not None:
            parameters, device = ready
            ratios = _call(batch, parameters, len(batch), device)
        else:
            with torch.no_grad():
                ratios = _run_staged(batch, Staging(batch))
            mark_changed([copy for copy in batch.copies if copy is not None])
        mark_changed(batch.operands["param"])
    return ratios
