"""Converts Adam's moments between floats and blocks of 8-bit codes."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import abi, library, memory
from ..abi import BLOCK_BYTES, BLOCK_VALUES, Rule
from ..executor import executor
from ..tensors import check_dense, check_typed

# In a parameter's state, in place of both moments: uint8, with one row for each block. Other code
# would take codes under the usual names for the moments themselves.
BLOCKS = "deepwheel_moments"

NEAREST = -1  # in place of a seed
_HOST = torch.device("cpu")


def blocks_for(size: int) -> int:
    return -(-size // BLOCK_VALUES)


def bytes_for(size: int) -> int:
    return blocks_for(size) * BLOCK_BYTES


def zeros(size: int, device: torch.device) -> Tensor:
    if device == _HOST:
        return memory.zeros(bytes_for(size), torch.uint8).view(-1, BLOCK_BYTES)
    return torch.zeros(blocks_for(size), BLOCK_BYTES, dtype=torch.uint8, device=device)


def _convert(entry: str, blocks: Tensor, mean: Tensor, square: Tensor, seed: int) -> None:
    job = abi.MOMENTS.pack(
        blocks=blocks.data_ptr(),
        mean=mean.data_ptr(),
        square=square.data_ptr(),
        size=mean.numel(),
        seed=seed,
    )
    library.check(getattr(library.library(), entry)(job, executor(_HOST)))


def pack(mean: Tensor, square: Tensor, seed: int = NEAREST) -> Tensor:
    """Returns the blocks for two moments, on the CPU. With a seed, they round stochastically."""
    for name, each in zip(Rule.ADAM.moments, (mean, square)):
        check_dense(name, each)
    if mean.numel() != square.numel():
        raise ValueError(
            f"exp_avg has {mean.numel()} values, but exp_avg_sq has {square.numel()}. "
            "Is the state from another model?"
        )
    mean, square = (each.detach().to(_HOST, torch.float32).contiguous() for each in (mean, square))
    blocks = zeros(mean.numel(), _HOST)
    _convert("dw_pack_moments", blocks, mean, square, seed)
    return blocks


def check_blocks(blocks: Tensor, size: int) -> None:
    check_typed(BLOCKS, blocks, torch.uint8)
    if blocks.numel() != bytes_for(size):
        raise ValueError(
            f"{BLOCKS} has {blocks.numel()} bytes, but {size} values need {bytes_for(size)}. "
            "Is the state from another model?"
        )


def unpack(blocks: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns the two moments of `size` values, flat, in float32 and on the CPU."""
    check_blocks(blocks, size)
    mean, square = (torch.empty(size, dtype=torch.float32, device=_HOST) for _ in range(2))
    _convert("dw_unpack_moments", blocks.to(_HOST).contiguous(), mean, square, NEAREST)
    return mean, square


class Window:
    """The moments of a range of values in float32, which store() puts back into their blocks."""

    def __init__(self, blocks: Tensor, start: int, count: int) -> None:
        self._rows = blocks[start // BLOCK_VALUES : blocks_for(start + count)]
        self._whole = unpack(self._rows, len(self._rows) * BLOCK_VALUES)
        views = (each.narrow(0, start % BLOCK_VALUES, count) for each in self._whole)
        self.moments = dict(zip(Rule.ADAM.moments, views))

    def store(self) -> None:
        self._rows.copy_(pack(*self._whole))
