"""Describes one change that the hook makes to DeepSpeed."""

from __future__ import annotations

import enum
from dataclasses import dataclass

# Modules that several tables name.
CPU, CUDA = "accelerator.cpu_accelerator", "accelerator.cuda_accelerator"
CPU_ADAM, CPU_LION = "ops.adam.cpu_adam", "ops.lion.cpu_lion"
ENGINE = "runtime.engine"


class Harm(enum.Enum):
    """What happens to a user of stock DeepSpeed."""

    WRONG = enum.auto()  # It runs with no error, to a wrong result or lost data.
    STOPS = enum.auto()  # It raises, hangs or ends the process for no good reason.
    LACKS = enum.auto()  # Nothing is broken: the fix brings in our ops, or saves time.


@dataclass(frozen=True)
class Fix:
    name: str
    function: str  # file.function in compat; imported only when it is needed
    inside_deepspeed: str  # the modules that it changes
    # What it needs of them: `name`, or `Class.member`, where * is any class. `deepwheel build`
    # looks for each in their source. With a leading ~, it looks anywhere in DeepSpeed.
    targets: str
    harm: Harm
    symptom: str  # what stock DeepSpeed does, in Markdown, for the page of corrections
    releases: str = ""  # a version specifier; empty for all
    # Runs on the empty module, and may return a function to call once the module has run.
    before_import: bool = False
    replaces_module: bool = False  # It fills the empty module, whose own code never runs.

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(f"deepspeed.{name}" for name in self.inside_deepspeed.split())
