"""One optimizer step over any number of tensors, as one native call."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import repeat

import torch
from torch import Tensor

from . import library
from .batch import Batch, Rule
from .executor import executor
from .staging import Staging
from .tensors import Column, describe, describe_if_ready

_OPTIONS = struct.Struct("=8dq")
_PARAMETER = struct.Struct("=5Qqqi4B")
_STEP = struct.Struct("=qQqQqQ")


def _columns_if_ready(batch: Batch) -> dict[str, Column] | None:
    """None if some tensor needs a copy, or is wrong."""
    if any(copy is not None for copy in batch.copies):
        return None
    columns: dict[str, Column] = {}
    for name, tensors in batch.operands.items():
        if (column := describe_if_ready(tensors)) is None:
            return None
        columns[name] = column
    sizes = columns["param"].sizes
    moments = [columns[name].dtypes for name in batch.rule.moments]
    agree = moments[0] == moments[-1] and all(each.sizes == sizes for each in columns.values())
    return columns if agree else None


def _pack_copies(copies: Sequence[Tensor | None]) -> Column:
    column = Column([0] * len(copies), [], [0] * len(copies))
    for row, copy in enumerate(copies):
        if copy is not None:
            [column.addresses[row]], _, [column.dtypes[row]] = describe([copy])
    return column


def _call(batch: Batch, columns: dict[str, Column]) -> Tensor | None:
    def addresses(name: str) -> Sequence[int] | repeat[int]:
        return columns[name].addresses if name in columns else repeat(0)

    rows = b"".join(
        map(
            _PARAMETER.pack,
            *map(addresses, ("param", "grad", "exp_avg", "exp_avg_sq", "copy")),
            columns["param"].sizes,
            batch.steps,
            batch.groups,
            columns["param"].dtypes,
            columns["grad"].dtypes,
            columns[batch.rule.moments[0]].dtypes,
            columns["copy"].dtypes if "copy" in columns else repeat(0),
        )
    )
    options = b"".join(_OPTIONS.pack(*group) for group in batch.options)
    trust = None
    if batch.rule is Rule.LAMB:
        trust = torch.empty(len(batch), dtype=torch.float32, device="cpu")
    step = _STEP.pack(
        batch.rule.value,
        *(library.address_of(rows), len(batch)),
        *(library.address_of(options), len(batch.options)),
        0 if trust is None else trust.data_ptr(),
    )
    library.check(library.library().dw_optimizer_step(step, executor()))
    return trust


def run(batch: Batch) -> Tensor | None:
    """Checks everything, then steps. Returns LAMB's trust ratios, one for each parameter."""
    if (columns := _columns_if_ready(batch)) is not None:
        return _call(batch, columns)
    with torch.no_grad():
        staging = Staging(batch)
        columns = {name: describe(tensors) for name, tensors in staging.operands.items()}
        trust = _call(batch, {**columns, "copy": _pack_copies(staging.copies)})
        staging.write_back()
    return trust
