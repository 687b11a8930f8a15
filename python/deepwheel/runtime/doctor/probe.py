"""The child process that runs ds_doctor's checks.

It logs each check before starting it, so that a crash can be traced to that check.
"""

from __future__ import annotations

import importlib.util
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from .. import __version__
from ..compat import hook
from ..compat.startup.probes import has_nvidia_driver
from ..native import gpus, library

_REINSTALL = "Run `deepwheel install`, or reinstall the DeepSpeed wheel with --force-reinstall."
_REINSTALL_TORCH = "Install torch as https://pytorch.org/get-started/locally/ says." + (
    " It also needs Microsoft's Visual C++ Redistributable." if sys.platform == "win32" else ""
)


class Probe:
    """Runs checks, and logs their results as JSON lines for the parent process."""

    def __init__(self, log: TextIO) -> None:
        self._log = log

    def send(self, **event: Any) -> None:
        print(json.dumps(event), file=self._log, flush=True)

    def check(self, name: str, remedy: str, body: Callable[[], str]) -> bool:
        self.send(check={"name": name, "remedy": remedy})
        try:
            outcome = {"ok": True, "detail": body(), "remedy": None}
        except Exception as error:
            cause = error.__cause__
            detail = f"{type(error).__name__}: {error}"
            if cause is not None and str(cause) not in detail:
                detail += f" ({cause})"
            outcome = {"ok": False, "detail": detail, "remedy": remedy}
        self.send(check={"name": name, **outcome})
        return bool(outcome["ok"])

    def library(self) -> str:
        self.send(facts={"cuda_images": gpus.cuda_images()})
        self.send(facts={"instruction_set": library.instruction_set()})
        try:
            driver, found = gpus.survey()
            self.send(facts={"cuda_driver": driver, "gpus": found})
        except RuntimeError as error:  # It fails a check only if torch would use a GPU.
            self.send(notes=[str(error)] if has_nvidia_driver() else [])
        return str(library.PATH)

    def torch(self) -> str:
        import torch

        from ..native.threads import thread_source

        threads = {"threads": torch.get_num_threads(), "thread_source": thread_source().description}
        self.send(facts={"torch": torch.__version__, **threads})
        # torch.cuda.get_arch_list() is empty just when it matters: where CUDA cannot start.
        images = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
        self.send(facts={"torch_images": images.split()})
        return str(Path(torch.__file__).parent)

    def deepspeed(self) -> str:
        if importlib.util.find_spec("deepspeed") is None:
            raise ModuleNotFoundError("DeepSpeed is not installed")
        if __package__ != "_deepwheel.doctor":
            hook.activate()
        import deepspeed

        accelerator = deepspeed.get_accelerator()._name
        self.send(facts={"deepspeed": deepspeed.__version__, "accelerator": accelerator})
        if not hook.installed():
            raise RuntimeError("a stock DeepSpeed has taken the place of deepwheel's")
        if hook.may_compile():
            self.send(notes=["This DeepSpeed is stock: programs must call deepwheel.activate()."])
        if deepspeed.__git_branch__ == hook.UNTRIED_BRANCH:
            self.send(notes=["This DeepSpeed release is untried: only its source was checked."])
        return str(deepspeed.__path__[0])


def main(log_path: str) -> None:
    with Path(log_path).open("w", encoding="utf-8") as log:
        probe = Probe(log)
        probe.send(facts={"deepwheel": __version__})
        has_library = probe.check(
            "library", f"Follow the message, or else: {_REINSTALL}", probe.library
        )
        if (
            probe.check("torch", _REINSTALL_TORCH, probe.torch)
            and probe.check("deepspeed", f"{_REINSTALL} Then run `pip check`.", probe.deepspeed)
            and has_library
        ):
            from .trials import trials

            for name, trial in trials().items():
                remedy = f"Follow the message, or else: {_REINSTALL}"
                probe.check(name, remedy, trial)
        probe.send(finished=True)
