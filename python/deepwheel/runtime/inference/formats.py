"""What a state dict holds of a quantized layer, and the check that it is whole."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ..native.matmul import Matrix

# What a quantized layer may have in a state dict, besides its weight and bias
QUANTIZED_KEYS = ("scale", "input_scale", "weight_format")


def format_of(matrix: Matrix) -> list[int] | None:
    """Returns its weight_format: bits, inputs and group size. int8 weights need none."""
    return [4, matrix.inputs, matrix.group_size] if matrix.int4_inputs else None


def check_stored(stored: Matrix, own: Matrix, given: Mapping[str, Tensor], prefix: str) -> None:
    """Raises unless the matrix that a state dict gives can take the place of a layer's own."""
    dense = Matrix._make(
        each.new_empty(each.shape, device="meta") if isinstance(each, Tensor) else each
        for each in stored
    )
    outputs = len(own.weight)
    if not dense.is_packable() or (len(dense.weight), dense.inputs) != (outputs, own.inputs):
        shapes = {f"{prefix}{key}": tuple(each.shape) for key, each in given.items()}
        raise ValueError(
            f"The state dict has {shapes}, which are not the quantized weights of a layer with "
            f"{own.inputs} inputs and {outputs} outputs. Load the whole state dict, into a model "
            "of the config that it came from."
        )
    format = given["weight_format"].tolist() if "weight_format" in given else None
    if format != format_of(stored):
        raise ValueError(
            f"{prefix}weight_format is {format} in the state dict, which does not describe its "
            f"{stored.weight.dtype} weights. Load the whole state dict, with the release of "
            "deepwheel that saved it or a later one."
        )
