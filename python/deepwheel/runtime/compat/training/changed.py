"""Carries weights that were loaded or changed after initialize() into the master weights.

Otherwise the next step overwrites them with the stale masters. torch counts the in-place changes
of a tensor, and DeepSpeed's own updates go through `.data`, which it does not count. A user's
change through `.data` shows in a checksum of the weights.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..offload.parameters import read_partition
from ..patching import Function, overridden, wrap
from ..update.plan import plan_of
from . import masters
from .checksums import Checksums
from .masters import Master
from .pieces import Piece


def _values_of(piece: Piece) -> Tensor:
    if hasattr(piece.parameter, "ds_tensor"):
        return read_partition(piece.parameter)[: piece.length]
    return piece.within(piece.parameter.detach())


def _follow(master: Tensor, weights: Tensor) -> None:
    """Copies weights into a master, except where it rounds to them: there it has more digits."""
    new = weights.to(master.device).view(master.shape)
    master.copy_(torch.where(master.to(new.dtype) == new, master, new))


class Changes:
    def __init__(self, wrapper: Any, found: list[Master], groups: list[list[Tensor]]) -> None:
        # Under ZeRO-3, every change is made inside GatheredParameters, which counts it.
        self.sums = None if hasattr(wrapper, "swap_optimizer") else Checksums(wrapper, groups)
        self._masters = found
        self._params = [each for group in groups for each in group]
        self._versions = [each._version for each in self._params]
        self._stale: dict[int, list[Piece]] = {}  # by the id of a master

    def look(self, engine: Any) -> bool:
        """Notes which masters may be stale, and returns whether any are. All ranks must call it."""
        earlier, self._versions = self._versions, [each._version for each in self._params]
        any_may = self.sums is not None and self.sums.have_changed()
        flags = [any_may or old != new for old, new in zip(earlier, self._versions)]
        flags = masters.on_any_rank(engine, flags)
        if changed := {id(each) for each, flag in zip(self._params, flags) if flag}:
            for master in self._masters:
                if pieces := [each for each in master.pieces if id(each.parameter) in changed]:
                    self._stale.setdefault(id(master.tensor), []).extend(pieces)
        return bool(self._stale)

    def _refresh(self, master: Tensor) -> None:
        for piece in self._stale.pop(id(master), ()):
            # Only a flat master is sure to be contiguous.
            old = piece.of(master.detach()) if master.dim() == 1 else master.detach()
            _follow(old, _values_of(piece))

    def _refresh_in_files(self, wrapper: Any, index: int, master: Tensor) -> None:
        stale, stream = self._stale.pop(id(master)), wrapper._deepwheel_stream
        for start, values, _ in stream.pieces(wrapper, index, ()):
            for piece in stale:
                low = max(start, piece.offset)
                high = min(start + len(values), piece.offset + piece.length)
                if low < high:
                    new = _values_of(piece)[low - piece.offset : high - piece.offset]
                    _follow(values[low - start : high - start], new)
        stream.finish(wrapper)

    def before(self, optimizer: Any, step: Function, *args: Any, **kwargs: Any) -> Any:
        """Refreshes the masters that an optimizer is about to step, while they are in memory."""
        for group in optimizer.param_groups:
            for master in group["params"]:
                self._refresh(master)
        return step(*args, **kwargs)

    def refresh_all(self, wrapper: Any) -> None:
        for index, master in enumerate(self._masters):
            if id(master.tensor) not in self._stale:
                continue
            on_disk = hasattr(wrapper, "swap_optimizer") and wrapper._swappable_optimizer_subgroup(
                index
            )
            if on_disk and plan_of(wrapper):
                self._refresh_in_files(wrapper, index, master.tensor)
                continue
            if on_disk:
                wrapper._prepare_sub_group(index, set())
            self._refresh(master.tensor)
            if on_disk:
                wrapper._release_sub_group(index, set())


def _catch_up(engine: Any) -> None:
    if engine._deepwheel_changes and engine._deepwheel_changes.look(engine):
        engine._deepwheel_changes.refresh_all(engine.optimizer)


def follow_weights(module: Any) -> None:
    """Updates the masters of changed weights before a step or a save."""
    kind = module.DeepSpeedEngine
    kind._deepwheel_changes = None

    @wrap(kind, "_configure_optimizer")
    def _configure(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        if layout := masters.find(engine.optimizer):
            engine._deepwheel_changes = Changes(engine.optimizer, *layout)

    @wrap(kind, "_take_model_step")
    def _step(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        changes = engine._deepwheel_changes
        with ExitStack() as overrides:
            is_stale = changes and changes.look(engine)
            if is_stale and plan_of(engine.optimizer):  # Its step never holds a whole master.
                changes.refresh_all(engine.optimizer)
            elif is_stale:
                for each in masters.optimizers_of(engine):
                    ours = functools.partial(changes.before, each, each.step)
                    overrides.enter_context(overridden(each, step=ours))
            result = original(engine, *args, **kwargs)
        if changes and changes.sums:
            changes.sums.note()
        return result

    @wrap(kind, "save_checkpoint")
    def _save(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        _catch_up(engine)
        return original(engine, *args, **kwargs)

    @wrap(kind, "destroy")
    def _destroy(original: Function, engine: Any) -> None:
        vars(engine).pop("_deepwheel_changes", None)
        original(engine)
