"""The `zenflow_adam_*` functions of cpu_adam: an Adam worker that another process drives.

The two sides share a control block. Each counter in it has one writer, and the other side polls.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..native.tensors import DeviceError, check_dense

MOST_GROUPS = 1024
_SETTINGS = ("lr", "beta1", "beta2", "eps", "weight_decay", "bias_correction")
_SHORTEST_SLEEP, _LONGEST_SLEEP = 5e-5, 2e-3


class _Control(ctypes.Structure):
    _fields_ = (
        # The trainer writes these,
        ("groups", ctypes.c_int64),
        ("submitted", ctypes.c_int64),
        ("reported", ctypes.c_int64),
        ("must_exit", ctypes.c_int64),
        ("side", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("settings", ctypes.c_double * len(_SETTINGS) * MOST_GROUPS),
        # and the worker these.
        ("finished", ctypes.c_int64),
        ("has_failed", ctypes.c_int64),
    )


class _Group(NamedTuple):
    param: Tensor
    sides: tuple[Sequence[Tensor], Sequence[Tensor]]  # each a gradient and two moments
    stale: Tensor | None


class _Worker(NamedTuple):
    update: Callable[..., object]
    cores: list[int]
    groups: list[_Group]


_workers: dict[int, _Worker] = {}
_handles = itertools.count()


def _worker(handle: int) -> _Worker:
    if handle not in _workers:
        raise ValueError(f"handle {handle} does not exist. Call zenflow_adam_create first.")
    return _workers[handle]


def _control(address: int) -> _Control:
    if address <= 0 or address % ctypes.alignment(_Control):
        raise ValueError(
            f"{address:#x} is not the address of a control block. Pass the data_ptr() of a "
            "shared uint8 tensor with zenflow_adam_ctrl_size() elements."
        )
    return _Control.from_address(address)


def _fence() -> None:
    """Keeps earlier reads and writes ahead of later ones, which ARM does not do by itself."""
    time.sleep(0)  # It releases the GIL's mutex, and takes it again.


def _poll(is_over: Callable[[], object], seconds: float = math.inf) -> None:
    deadline, pause = time.monotonic() + seconds, _SHORTEST_SLEEP
    while not is_over() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_SLEEP)


def ctrl_size() -> int:
    """Returns the bytes that a control block takes."""
    return ctypes.sizeof(_Control)


def ctrl_init(address: int, groups: int) -> None:
    """Prepares a control block, before the worker starts."""
    if not 0 <= groups <= MOST_GROUPS:
        raise ValueError(f"A control block holds 0 to {MOST_GROUPS} groups, not {groups}.")
    control = _control(address)
    ctypes.memset(address, 0, ctrl_size())
    control.groups = groups


def ctrl_exit(address: int) -> None:
    """Makes run_worker() return, after any step that was submitted."""
    _fence()
    _control(address).must_exit = 1


def submit(
    address: int,
    now_state: int,
    step: int,
    lr: Sequence[float],
    beta1: Sequence[float],
    beta2: Sequence[float],
    eps: Sequence[float],
    weight_decay: Sequence[float],
    bias_correction: Sequence[int],
) -> None:
    """Asks for a step with the gradients and moments that `now_state` picks. Lists are by group."""
    control = _control(address)
    columns: list[Sequence[float]] = [lr, beta1, beta2, eps, weight_decay, bias_correction]
    if now_state not in (0, 1):
        raise ValueError(f"now_state is {now_state!r}, but must be 0 or 1.")
    for name, column in zip(_SETTINGS, columns):
        if len(column) != control.groups:
            raise ValueError(f"{name} has {len(column)} values for {control.groups} groups.")
    if control.finished < control.submitted:
        raise RuntimeError("The last step is not finished. Call zenflow_adam_wait first.")
    for row, values in zip(control.settings, zip(*columns)):
        row[:] = values
    control.side, control.step = now_state, step
    _fence()
    control.submitted += 1


def wait(address: int, seconds: float) -> bool:
    """Returns True once for each finished step, and False if none finishes in time."""
    control = _control(address)
    _poll(lambda: control.finished > control.reported or control.has_failed, seconds)
    if control.finished > control.reported:
        _fence()
        control.reported += 1
        return True
    if control.has_failed:
        raise RuntimeError("ZenFlow's worker failed in a step. Its own traceback has the cause.")
    return False


def create(update: Callable[..., object], cores: Sequence[int]) -> int:
    """Returns the handle of a new worker. `update` is an optimizer's adam_update."""
    handle = next(_handles)
    _workers[handle] = _Worker(update, list(cores), [])
    return handle


def register_group(
    handle: int,
    param: Tensor,
    grad0: Tensor,
    grad1: Tensor,
    exp_avg0: Tensor,
    exp_avg1: Tensor,
    exp_avg_sq0: Tensor,
    exp_avg_sq1: Tensor,
    stale: Tensor | None,
) -> None:
    """Adds a parameter to the worker's steps. `stale` receives its values after each."""
    worker = _worker(handle)
    sides = (grad0, exp_avg0, exp_avg_sq0), (grad1, exp_avg1, exp_avg_sq1)
    named = {"param": param} if stale is None else {"param": param, "stale": stale}
    for number, side in enumerate(sides):
        named.update(zip((f"grad{number}", f"exp_avg{number}", f"exp_avg_sq{number}"), side))
    for name, tensor in named.items():
        check_dense(name, tensor)
        if not tensor.is_cpu:
            raise DeviceError(f"{name} is on {tensor.device}. Move it to the CPU.")
        if tensor.numel() != param.numel():
            raise ValueError(f"{name} has {tensor.numel()} values, but param has {param.numel()}.")
    worker.groups.append(_Group(param, sides, stale))


def destroy(handle: int) -> None:
    _workers.pop(handle, None)


@contextmanager
def _on_cores(cores: list[int]) -> Iterator[None]:
    """Uses one thread for each core. Only Linux lets Python pin a thread."""
    with ExitStack() as restore:
        if cores and sys.platform == "linux":
            restore.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores)
        if cores:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(len(cores))
        yield


def _serve(worker: _Worker, control: _Control) -> None:
    if len(worker.groups) != control.groups:
        raise ValueError(
            f"The control block is for {control.groups} groups, but {len(worker.groups)} are "
            "registered."
        )
    parent = multiprocessing.parent_process()

    def must_exit() -> bool:
        # A trainer that is killed never asks.
        return bool(control.must_exit or (parent is not None and not parent.is_alive()))

    while True:
        _poll(lambda: control.submitted > control.finished or must_exit())
        _fence()
        if control.submitted == control.finished:
            return
        for group, settings in zip(worker.groups, control.settings):
            tensors = group.param, *group.sides[control.side]
            worker.update(control.step, *settings, *tensors, copy=group.stale)
        _fence()
        control.finished += 1


def run_worker(handle: int, address: int) -> None:
    """Takes each step that is submitted, until ctrl_exit() or the end of the parent process."""
    control = _control(address)
    try:
        worker = _worker(handle)
        with _on_cores(worker.cores):
            _serve(worker, control)
    except BaseException:
        control.has_failed = 1
        raise
