"""Lists every change that the hook makes to DeepSpeed. Each fix's function says why."""

from . import (
    checkpoints,
    clients,
    config,
    disk,
    features,
    layers,
    linear,
    ops,
    optimizers,
    parts,
    reflow,
    settings,
    startup,
    swap,
    training,
    update,
)
from .fix import Fix, Harm

__all__ = ["FIXES", "Fix", "Harm"]

# Fixes to one module apply in this order, so a later wrapper runs outside an earlier one.
FIXES = (
    *ops.FIXES,
    *startup.FIXES,
    *config.FIXES,
    *optimizers.FIXES,
    *training.FIXES,
    *parts.FIXES,
    *settings.FIXES,
    *features.FIXES,
    *reflow.FIXES,
    *clients.FIXES,
    *layers.FIXES,
    *linear.FIXES,
    *disk.FIXES,
    *swap.FIXES,
    *update.FIXES,
    *checkpoints.FIXES,
)
