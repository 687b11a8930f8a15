"""Puts a tensor's values in an awkward view, and takes memory away from tensors."""

import math

import torch

FILLER = 77


class View:
    """A tensor's values at an offset, with gaps and in any order, amid values that must stay."""

    def __init__(self, values, choose):
        order = choose.sample(range(values.dim()), values.dim())
        strides, size = [0] * values.dim(), choose.choice([1, 1, 2])
        is_dense = choose.random() < 0.3
        for axis in order:
            strides[axis] = size
            size = size * values.shape[axis] + choose.choice([0, 0, 1, 3])
        if is_dense:
            strides = [math.prod(values.shape[axis + 1 :]) for axis in range(values.dim())]
        self._layout = values.shape, strides, choose.choice([0, 1, 3, 8])
        self._memory = values.new_full((size + 16,), FILLER)
        self.tensor = self._memory.as_strided(*self._layout).copy_(values)

    def has_its_surroundings(self):
        rest = self._memory.clone()
        rest.as_strided(*self._layout).fill_(FILLER)
        return bool((rest == FILLER).all())


def bytes_needed(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (tensor.storage_offset() + last + 1) * tensor.element_size()


def shrunk(tensor, missing=1):
    """Resizes the tensor's storage so that it lacks that many bytes, or all of them."""
    tensor.untyped_storage().resize_(max(bytes_needed(tensor) - missing, 0))
    return tensor


def refusal(call):
    """Returns the ValueError's text. pytest.raises would print the arguments, and so read them."""
    try:
        call()
    except ValueError as error:
        return str(error)
    except Exception as error:
        return f"another error: {type(error).__name__}"
    return "no error"


def is_refused(call):
    message = refusal(call)
    return "storage freed" in message or "past the end of its storage" in message


def flattened(result):
    if isinstance(result, (list, tuple)):
        return [leaf for each in result for leaf in flattened(each)]
    return [result.cpu() if isinstance(result, torch.Tensor) else result]
