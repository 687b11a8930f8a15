"""Starts DeepSpeed's process group with no launcher, no mpi4py and no nccl."""

from __future__ import annotations

import inspect
import os
import sys
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ..patching import Function, wrap

IS_WINDOWS = sys.platform == "win32"
_HAS_OLD_GLOO = torch.__version__ < "2.2"  # It lacks bfloat16, and collectives that ZeRO-3 calls.

_LAUNCHERS_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def _number(variable: str, default: int) -> int:
    typed = os.environ.get(variable, "").strip(" \"'")  # cmd.exe keeps quotes and end spaces.
    try:
        return int(typed or default)
    except ValueError:
        raise ValueError(f"{variable} is {typed!r}. Set it to a number, or unset it.") from None


def _mpi_size() -> int | None:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # RuntimeError means that no MPI library is installed.
        return None
    return int(MPI.COMM_WORLD.Get_size())


def is_alone(size: int = -1) -> bool:
    """Whether this process is the only rank.

    Any sign of other ranks counts, since a wrong True would make every rank train by itself.
    """
    if size > 0:
        return size == 1
    if size := _number("WORLD_SIZE", 0):
        return size == 1
    is_one_of_many = _number("RANK", 0) > 0 or _number("LOCAL_RANK", 0) > 0
    return not is_one_of_many and max(_number(name, 1) for name in _MPI_SIZES) == 1


def _missing_variables() -> list[str]:
    return [name for name in _LAUNCHERS_VARIABLES if name not in os.environ]


def need_no_launcher(module: Any) -> None:
    """Lets init_distributed() start a single process without a launcher or MPI.

    With no launcher, stock imports mpi4py and runs `hostname -I`, even for one process.
    """
    signature = inspect.signature(module.init_distributed)

    @wrap(module, "init_distributed")
    def _(original: Function, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given, missing = call.arguments, _missing_variables()
        starts = not dist.is_initialized() and given["dist_init_required"] is not False
        if starts and missing and not (module.in_aml() or module.in_aws_sm()):
            mpi_size = _mpi_size() if given["auto_mpi_discovery"] else None
            if is_alone(given["world_size"]) and mpi_size in (None, 1):
                os.environ.update(RANK="0", WORLD_SIZE="1")
                os.environ.setdefault("LOCAL_RANK", "0")  # It picks the GPU.
                given["auto_mpi_discovery"] = False
            elif mpi_size is None and given["init_method"]:
                given["auto_mpi_discovery"] = False
            elif mpi_size is None and given["auto_mpi_discovery"]:
                raise RuntimeError(
                    f"This process is one of several ranks, but lacks {', '.join(missing)}. Start "
                    "it with `deepspeed`, or with mpirun once mpi4py is installed."
                )
        original(*call.args, **call.kwargs)


def _needs_ours(backend: str | None, size: int, init_method: str | None) -> bool:
    name = (backend or "nccl").lower()
    if name not in ("nccl", "gloo"):
        return name == "deepwheel"
    if IS_WINDOWS:
        return True
    if name == "nccl" and not (dist.is_nccl_available() and torch.cuda.is_available()):
        return True
    if name == "gloo" and _HAS_OLD_GLOO:
        return True
    return size == 1 and not init_method and not {"MASTER_ADDR", "MASTER_PORT"} <= {*os.environ}


def choose_backend(module: ModuleType) -> None:
    """Uses our process group where nccl or gloo is missing, too old or unreliable.

    Windows has no nccl, and its gloo may fail to start, or crash on a CUDA tensor. Ours also serves
    a single rank that has no rendezvous address, and a program that asks for nccl without a GPU.
    """

    @wrap(module.TorchBackend, "init_process_group")
    def _(
        original: Function,
        self: Any,
        backend: str | None,
        timeout: timedelta,
        init_method: str | None,
        rank: int,
        size: int,
    ) -> None:
        from ...distributed import start

        if not dist.is_initialized():
            known_size = size if size > 0 else _number("WORLD_SIZE", -1)
            if _needs_ours(backend, known_size, init_method):
                known_rank = rank if rank >= 0 else _number("RANK", -1)
                start.start(known_rank, known_size, init_method, timeout)
        elif dist.get_backend() == "gloo" and (
            _HAS_OLD_GLOO or (IS_WINDOWS and torch.cuda.is_available())
        ):
            start.take_over(timeout)
        original(self, backend, timeout, init_method, rank, size)
