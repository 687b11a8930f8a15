"""Connects the second pass to ZeRO-3, whose own step() still decides what to do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ...native import memory
from ..patching import Function, overridden, wrap
from . import files, resident, zero3_sums
from .plan import plan_of
from .step import pieces_in_memory, scale_of, stepping
from .sums import is_alone, lend_gradient
from .weights import PIECE, InMemory, Scattered, Staging, Weights, share_if_equal


def _weights(zero: Any, index: int) -> Weights:
    flat, staging = zero.fp16_partitioned_groups_flat[index], zero._deepwheel_staging
    return Scattered(zero.fp16_groups[index], staging) if flat is None else InMemory(flat, staging)


@contextmanager
def _finishing(zero: Any) -> Iterator[None]:
    """Waits afterwards for all that is on its way to the GPU or the disk, even after an error."""
    with ExitStack() as waits:
        waits.callback(zero._deepwheel_staging.wait)
        if zero.swap_optimizer:
            waits.callback(zero._deepwheel_stream.finish, zero)
        yield


def _step_in_one_pass(step: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
    stock_unscale, stock_step = zero.unscale_and_clip_grads, zero._optimizer_step
    stock_end, scale = zero._post_step, 1.0

    def note_scale(index: int, norm: object) -> None:
        def unscale(probe: Tensor) -> None:
            masters = {index: SimpleNamespace(grad=probe)}
            with overridden(zero, fp32_partitioned_groups_flat=masters):
                stock_unscale(index, norm)

        nonlocal scale
        scale = scale_of(unscale)

    def step_sub_group(index: int) -> None:
        master, sums = zero.fp32_partitioned_groups_flat[index], zero3_sums.flat_sums(zero, index)
        is_on_disk = zero._swappable_optimizer_subgroup(index)
        pieces = partial(zero._deepwheel_stream.pieces, zero, index) if is_on_disk else None
        lend_gradient(master, sums)
        try:
            with stepping(zero.optimizer, sums, scale, _weights(zero, index), pieces):
                stock_step(index)
        finally:  # After an error, stock would leave the master in its group, and fail to load.
            master.grad = None
            zero._clear_fp32_optimizer_param_groups()

    def end(*timers: object) -> None:
        waits.close()  # Stock goes on to gather the weights.
        stock_end(*timers)

    def nothing(*args: object) -> None:
        return None

    skipped = (
        *("_prepare_sub_group", "_release_sub_group", "_grad_scale_for_cpu_adam"),
        "_reassign_or_swap_out_partitioned_parameters",
    )
    ours = {"unscale_and_clip_grads": note_scale, "_optimizer_step": step_sub_group}
    zero3_sums.complete(zero)
    with (
        overridden(zero, **ours, **dict.fromkeys(skipped, nothing), _post_step=end),
        ExitStack() as waits,
    ):
        waits.enter_context(_finishing(zero))
        return step(zero, *args, **kwargs)


def _after_load(zero: Any) -> None:
    """Sets the model's weights from the masters, a few pieces at a time, and drops the sums."""
    zero.reset_cpu_buffers()
    with _finishing(zero):
        for index, master in enumerate(zero.fp32_partitioned_groups_flat):
            weights = _weights(zero, index)
            if zero._swappable_optimizer_subgroup(index):
                pieces = zero._deepwheel_stream.pieces(zero, index, (), writes=False)
            else:
                pieces = pieces_in_memory(master, {}, PIECE)
            for start, values, _ in pieces:
                weights.send(start, weights.place(start, start + len(values)).copy_(values))


def _create_masters_in_pieces(original: Function, zero: Any, *args: Any, **kwargs: Any) -> None:
    """Has stock make only the placeholders of the masters that are on disk."""
    if not (plan_of(zero) and zero.swap_optimizer):
        original(zero, *args, **kwargs)
        return
    fill = zero._swap_in_sub_group_to_flat_buffer

    def fill_if_in_memory(buffer: Tensor, index: int) -> None:
        if not zero._swappable_optimizer_subgroup(index):
            fill(buffer, index)

    with (
        overridden(zero, _swap_in_sub_group_to_flat_buffer=fill_if_in_memory),
        overridden(zero, offload_optimizer_fast_init=False),
        overridden(zero.optimizer_swapper, initialize_parameters=lambda **tensors: None),
    ):
        original(zero, *args, **kwargs)
    for index in filter(zero._swappable_optimizer_subgroup, range(len(zero.fp16_groups))):
        files.write_masters(zero, index)


def _share_masters(zero: Any) -> None:
    for pair in zip(zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat):
        if zero._deepwheel_is_alone and pair[1] is not None:
            share_if_equal(*pair)


def connect(module: Any) -> None:
    kind = module.DeepSpeedZeroOptimizer_Stage3
    wrap(kind, "_create_fp32_partitions")(_create_masters_in_pieces)
    zero3_sums.take_gradients(kind)
    zero3_sums.expose_gradients(kind)
    resident.gather_for_backward(kind)

    @wrap(kind, "_setup_for_real_optimizer")
    def _start(original: Function, zero: Any, *args: Any, **kwargs: Any) -> None:
        if not (plan := plan_of(zero)):
            original(zero, *args, **kwargs)
            return
        memory.give_back()  # ZeRO has copied the weights twice by now.
        zero._deepwheel_staging, zero._deepwheel_stream = Staging(plan.locks_memory), files.Stream()
        zero._deepwheel_after_load = _after_load
        zero._deepwheel_is_alone = is_alone(zero)
        if zero._deepwheel_is_alone:
            zero.reduce_bucket_size = 1
        # Stock would give each master a gradient of its own there, beside the sums.
        with overridden(zero, initialize_optimizer_states=partial(_share_masters, zero)):
            original(zero, *args, **kwargs)
        if plan.locks_memory:
            zero3_sums.lock(zero)
        if zero._deepwheel_is_alone:
            resident.keep_gathered(zero)

    @wrap(kind, "step")
    def _step(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        if plan_of(zero):
            return _step_in_one_pass(original, zero, *args, **kwargs)
        return original(zero, *args, **kwargs)
