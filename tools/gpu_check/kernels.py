"""Every CUDA kernel, with the test cases that launch it and check its results.

tests/gpu/test_check_kernels.py compares this table with src/cuda/kernels, and confirms in the
emulator that each case launches its kernels.
"""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    file: str  # under tests/
    function: str
    parameters: str = ""  # a regular expression that the id in brackets must contain

    @property
    def path(self) -> str:
        return f"tests/{self.file}"

    @property
    def pattern(self) -> str:
        """A regular expression for the pytest ids of this case."""
        return rf"^{re.escape(self.path)}::{self.function}\[.*{self.parameters}"


@dataclass(frozen=True)
class Group:
    """Kernels that one case launches together. They share a process and a verdict."""

    part: str
    kernels: tuple[str, ...]
    case: Case
    substitute: Case | None = None  # if `case` cannot run under the sanitizer or on the CPU

    @property
    def portable_case(self) -> Case:
        return self.substitute or self.case


def _optimizer(name: str) -> Case:
    return Case("optimizers/test_steps.py", "test_every_type_in_one_step", f"newest.*fused_{name}-")


def _matmuls(*formats: str) -> tuple[str, ...]:
    return tuple(f"matmul_{rows}_{each}" for each in formats for rows in ("row", "rows"))


_MATMUL = "inference/test_matmul.py"
_LAYOUTS = "layers/test_row_layouts.py"

GROUPS = (
    Group(
        "inference",
        _matmuls("float32", "float16", "bfloat16", "int8", "int4"),
        Case(_MATMUL, "test_any_aligned_size_and_group"),
    ),
    Group("inference", ("matmul_any", "expand_weights"), Case(_MATMUL, "test_ragged_sizes")),
    Group(
        "inference",
        ("attend_heads",),
        Case("inference/test_attention.py", "test_steps_on_a_long_cache", "float32"),
    ),
    Group(
        "inference",
        ("store_words",),
        # Decoding falls back to plain launches in silence, so the case must count the replays.
        Case("inference/test_caches.py", "test_steps_replay_a_graph_which_a_move_frees"),
        # That case reads the statistics of torch's caching allocator, which memcheck runs without.
        substitute=Case(
            "inference/test_generation.py",
            "test_greedy_tokens_through_the_engine_and_the_module",
            "eager",
        ),
    ),
    Group(
        "optimizers",
        ("adam_update", "adam_update_stochastic", "adam_update_blocks"),
        Case(
            "optimizers/test_precision.py",
            "test_each_form_takes_every_type_in_one_step",
            "newest",
        ),
    ),
    Group("optimizers", ("lion_update",), _optimizer("lion")),
    Group("optimizers", ("lamb_measure", "lamb_trust", "lamb_update"), _optimizer("lamb")),
    Group(
        "quantizers",
        ("pack_groups", "unpack_values"),
        Case("quantization/test_minifloats.py", "test_round_trips_give_the_nearest_value", "-zero"),
    ),
    Group(
        "quantizers",
        (*_matmuls("minifloats"), "transposed_matmul_row", "transposed_matmul_rows"),
        Case("quantization/test_matmul.py", "test_few_rows", "True"),
    ),
    Group(
        "quantizers",
        _matmuls("e4m3"),
        Case("quantization/test_matmul.py", "test_few_rows", "e4m3-True"),
    ),
    Group(
        "quantizers",
        ("quantize_groups", "dequantize_groups"),
        Case("quantization/test_integers.py", "test_round_trips"),
    ),
    # These cases call no matmul. With a kernel filter, racecheck itself faults in a float16 matmul
    # of cuBLAS, even in a program that has only torch (CUDA 13.0 on an H100).
    Group("layers", ("map_rows", "map_octets"), Case(_LAYOUTS, "test_any_terms_and_width", "SILU")),
    Group(
        "layers",
        tuple(f"map_held_rows_{octets}" for octets in (1, 2, 3, 4)),
        Case(_LAYOUTS, "test_any_terms_and_width", "(LAYER_NORM|SOFTMAX)"),
    ),
    Group(
        "layers",
        ("backward_rows", "backward_octets"),
        Case(_LAYOUTS, "test_gradients_of_any_width", "GELU_TANH"),
    ),
    Group(
        "layers",
        ("backward_held_rows",),
        Case(_LAYOUTS, "test_gradients_of_any_width", "(LAYER_NORM|SOFTMAX)"),
    ),
)

KERNELS = {kernel: group for group in GROUPS for kernel in group.kernels}
