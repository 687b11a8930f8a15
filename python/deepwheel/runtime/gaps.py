"""DeepSpeed's ops that we do not supply."""

from __future__ import annotations

from typing import NamedTuple


class Gap(NamedTuple):
    op: str
    needed_by: str
    instead: str


_OLD_ENGINE = "Use deepspeed.init_inference()."

GAPS = (
    Gap("cutlass_ops", "MoE and mixed-precision matmuls in FastGen", _OLD_ENGINE),
    Gap("ragged_device_ops", "FastGen (inference v2, MII)", _OLD_ENGINE),
    Gap("gds", "GPUDirect Storage", "Leave use_gds off: disk offload works without it."),
    Gap("dc", "DeepCompile", "Leave deepcompile off."),
    Gap("deepspeed_shm_comm", "a faster all-reduce among CPU ranks", "gloo takes its place."),
    Gap("deepspeed_ccl_comm", "the oneCCL backend", "Use gloo."),
    Gap("custom_collective", "a faster all-reduce between two GPUs", "nccl takes its place."),
    Gap("fused_glu", "segment kernel injection", "Use replace_with_kernel_inject."),
)


def advice(op: str) -> str:
    """Returns what a missing op is for and what to use instead, for an error message."""
    found = (f"It is for {gap.needed_by}. {gap.instead}" for gap in GAPS if gap.op == op)
    return next(found, "Turn off the feature that needs it.")
