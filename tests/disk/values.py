import random

import torch


def tensor_of(data):
    return (
        torch.tensor([], dtype=torch.uint8)
        if not data
        else torch.frombuffer(bytearray(data), dtype=torch.uint8)
    )


def random_bytes(count, seed=0):
    return tensor_of(random.Random(seed).randbytes(count))


def raw(tensor):
    """Returns the tensor's bytes in row-major order, as numpy gives them."""
    return tensor.detach().cpu().numpy().tobytes()
