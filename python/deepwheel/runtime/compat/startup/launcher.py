"""Makes the `deepspeed` launcher stop its ranks when it exits."""

from __future__ import annotations

import ctypes
import sys
from types import ModuleType
from typing import Any

from ..patching import Function, wrap

_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64-bit Windows."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("other_limits", ctypes.c_uint64 * 15),
    )


def _end_children_with_this_process() -> None:
    """Puts this process in a Windows job object that kills its children when it exits.

    Children inherit the job, and Windows closes the job's only handle however this process ends.
    """
    if sys.platform == "win32":
        kernel, handle = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.c_void_p
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = handle
        job, limits = handle(kernel.CreateJobObjectW(None, None)), _Limits(flags=_KILL_ON_JOB_CLOSE)
        setting = _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
        if not (
            job
            and kernel.SetInformationJobObject(job, *setting)
            and kernel.AssignProcessToJobObject(job, handle(kernel.GetCurrentProcess()))
        ):
            raise ctypes.WinError(ctypes.get_last_error())


def stop_ranks(module: ModuleType) -> None:
    """Makes the ranks exit with the launcher, and makes Ctrl-C exit quietly.

    In stock, the ranks outlive a killed launcher on Windows, and Ctrl-C prints a traceback.
    """

    @wrap(module, "main")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        _end_children_with_this_process()
        try:
            return original(*args, **kwargs)
        except KeyboardInterrupt:
            raise SystemExit(130) from None
