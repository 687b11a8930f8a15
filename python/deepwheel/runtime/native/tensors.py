"""Checks that a tensor is safe to pass to native code by its address."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from .abi import Dtype
from .extents import check_extent

DTYPE_CODES = {
    torch.float32: Dtype.FLOAT32,
    torch.float16: Dtype.FLOAT16,
    torch.bfloat16: Dtype.BFLOAT16,
}


class DeviceError(ValueError, AssertionError):
    """A tensor is on the wrong device.

    It is also an AssertionError, since DeepSpeed asserts in this case and its callers catch that.
    """


def owns_its_values(kind: type) -> bool:
    """Whether tensors of this class have their own storage.

    DTensor and other wrappers do not, so their address means nothing.
    """
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def bytes_of(tensor: Tensor, name: str = "the tensor") -> Tensor:
    """Returns the tensor's values as a flat uint8 tensor: a view if possible, and else a copy."""
    values = with_memory(name, tensor).detach().resolve_conj().resolve_neg().contiguous()
    # contiguous() leaves any stride on a single value, and view() takes only 1.
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def is_plain(tensor: Tensor, name: str) -> bool:
    """Whether this is an ordinary dense tensor with memory.

    It is a quick test, for callers that leave any other tensor to torch. It raises for one that
    reaches past its storage, which torch would read too.
    """
    if type(tensor) not in (Tensor, Parameter) or not _is_strided(tensor):
        return False
    check_extent(name, tensor)
    return tensor.data_ptr() != 0


def with_memory(name: str, tensor: object) -> Tensor:
    """Returns the tensor if it is dense and has storage of its own. Otherwise raises, naming it."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if not owns_its_values(type(tensor)):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which has no dense storage of its own. "
            "Pass the plain tensor inside it (for a DTensor, .to_local())."
        )
    if not _is_strided(tensor):
        layout = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} is not dense: its layout is {layout}. Make it a dense tensor.")
    if tensor.is_meta:
        raise DeviceError(f"{name} is on the meta device, and has no values. Load them first.")
    check_extent(name, tensor)
    return tensor


def check_if_dense(name: str, values: Iterable[object]) -> None:
    """Checks the extent of each dense tensor among values that only torch will read."""
    for each in values:
        if isinstance(each, Tensor) and owns_its_values(type(each)) and _is_strided(each):
            check_extent(name, each)


def check_dense(name: str, tensor: object, also: torch.dtype | None = None) -> None:
    """Raises, naming the argument, unless this is a float tensor with memory of its own."""
    dtype = with_memory(name, tensor).dtype
    if dtype not in DTYPE_CODES and dtype != also:
        raise TypeError(f"{name} is {dtype}. Convert it to float32, float16 or bfloat16.")


def check_typed(name: str, tensor: object, *dtypes: torch.dtype) -> None:
    """Raises unless this is a dense tensor with memory of its own, and of one of these dtypes."""
    if (dtype := with_memory(name, tensor).dtype) not in dtypes:
        raise TypeError(f"{name} is {dtype}, but must be {' or '.join(map(str, dtypes))}.")


def check_beside(name: str, tensor: Tensor, first: Tensor, also: torch.dtype | None = None) -> None:
    """Runs check_dense, and also raises unless the tensor is on the same device as `first`."""
    check_dense(name, tensor, also)
    if tensor.device != first.device:
        raise DeviceError(
            f"{name} is on {tensor.device}, but the input is on {first.device}. "
            "Move them to one device."
        )


def check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have {shape}.")


def check_index_range(name: str, indexes: Tensor, count: int) -> None:
    if not indexes.numel() or (indexes.is_cuda and torch.cuda.is_current_stream_capturing()):
        return  # Values cannot be read back during CUDA graph capture.
    low, high = torch.stack(torch.aminmax(indexes)).tolist()
    if low < 0 or high >= count:
        raise IndexError(f"{name} has {low if low < 0 else high}, but must be in range({count}).")


def broadcast(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    sizes = zip(reversed(tensor.shape), reversed(shape))
    if tensor.dim() > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which does not fit {tuple(shape)}."
        )
    return tensor.expand(shape)


def check_writable(name: str, tensor: Tensor) -> None:
    strides = tensor.stride()
    if 0 in strides and any(size > 1 and not each for size, each in zip(tensor.shape, strides)):
        raise ValueError(f"{name} is an expanded view, whose values share memory. Clone it first.")
