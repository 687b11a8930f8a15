"""One optimizer step over any number of tensors, as one native call."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from . import library, rows
from .batch import Batch, Rule
from .executor import executor
from .staging import Staging

_OPTIONS = struct.Struct("=8dq")
_STEP = struct.Struct("=qQqQqQ")


def _call(batch: Batch, parameters: bytes) -> Tensor | None:
    options = b"".join(_OPTIONS.pack(*group) for group in batch.options)
    trust = None
    if batch.rule is Rule.LAMB:
        trust = torch.empty(len(batch), dtype=torch.float32, device="cpu")
    step = _STEP.pack(
        batch.rule.value,
        *(library.address_of(parameters), len(batch)),
        *(library.address_of(options), len(batch.options)),
        0 if trust is None else trust.data_ptr(),
    )
    library.check(library.library().dw_optimizer_step(step, executor()))
    return trust


def run(batch: Batch) -> Tensor | None:
    """Checks everything, then steps. Returns LAMB's trust ratios, one for each parameter."""
    if (parameters := rows.pack_if_ready(batch)) is not None:
        return _call(batch, parameters)
    with torch.no_grad():
        staging = Staging(batch)
        trust = _call(batch, rows.pack(batch, staging.operands, staging.copies))
        staging.write_back()
    return trust
