"""The check that a tensor lies within its storage, which guards every address that we pass on.

A storage can be freed or shrunk under its tensors, as FSDP does, and torch does not notice.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import add, le, mul

from torch import Tensor


class ExtentError(ValueError):
    """A tensor reaches past the end of its storage."""


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the number of elements from a view's first to its last."""
    return 1 + sum(map(mul, shape, strides)) - sum(strides) if all(shape) else 0


def storage_sizes(tensors: Iterable[Tensor]) -> Iterable[int]:
    return map(len, map(Tensor.untyped_storage, tensors))


def check_extent(name: str, tensor: Tensor) -> None:
    """Raises, naming the tensor, unless its storage holds all of its values. It must be dense."""
    count = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    needed = (tensor.storage_offset() + count) * tensor.element_size()
    held = len(tensor.untyped_storage())
    if needed <= held or not count:
        return
    if not held:
        raise ExtentError(f"{name} has had its storage freed. Gather or allocate it first.")
    raise ExtentError(
        f"{name} reaches past the end of its storage: it needs {needed} bytes, but the storage "
        f"has {held}. Gather or allocate it first."
    )


def all_fit(tensors: Sequence[Tensor], spans: Iterable[int], item_sizes: Iterable[int]) -> bool:
    """Whether check_extent() is sure to pass for each tensor, given what the caller has read.

    It runs no Python for each tensor, and so suits a step over thousands of them.
    """
    needed = map(mul, map(add, map(Tensor.storage_offset, tensors), spans), item_sizes)
    return all(map(le, needed, storage_sizes(tensors)))
