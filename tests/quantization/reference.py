"""A reference implementation of the minifloat formats, in Python integers and float64."""

import functools
import struct

import torch

# By name: the bits of the exponent and the mantissa, and DeepSpeed's largest value.
FORMATS = {
    "e2m1": (2, 1, 6),
    "e3m2": (3, 2, 28),
    "e4m3": (4, 3, 480),
    "e5m2": (5, 2, 114688),
    "e4m7": (4, 7, 510),
}
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def bits_of(name):
    return 1 + sum(FORMATS[name][:2])


@functools.cache
def values_of(name, has_zero):
    """Returns the value of every code of a format, in code order."""
    exponent_bits, mantissa_bits, _ = FORMATS[name]
    bias, sizes = 2 ** (exponent_bits - 1) - 1, []
    for exponent in range(2**exponent_bits):
        for mantissa in range(2**mantissa_bits):
            fraction = mantissa / 2**mantissa_bits
            is_subnormal = has_zero and exponent == 0
            sizes.append(
                (2 * fraction if is_subnormal else 1 + fraction) * 2.0 ** (exponent - bias)
            )
    return sizes + [-size for size in sizes]


def group_bytes(codes, scale, bits):
    number = sum(code << (bits * index) for index, code in enumerate(codes))
    return list(number.to_bytes(len(codes) * bits // 8, "little") + struct.pack("<f", scale))


def parsed(packed, name):
    """Splits packed bytes into each group's codes and its scale."""
    bits, codes, scales = bits_of(name), [], []
    for row in map(bytes, packed.tolist()):
        number = int.from_bytes(row[:-4], "little")
        codes.append([number >> at & (2**bits - 1) for at in range(0, 8 * len(row[:-4]), bits)])
        scales.append(struct.unpack("<f", row[-4:]))
    return torch.tensor(codes), torch.tensor(scales, dtype=torch.float64)


def decoded(packed, name, has_zero):
    codes, scales = parsed(packed, name)
    return torch.tensor(values_of(name, has_zero), dtype=torch.float64)[codes] * scales


def weight_of(parameter, name="e4m3"):
    """Decodes a QuantizedParameter's bytes to its float64 weight."""
    shape, has_zero = parameter.quantizer.orig_shape, parameter.quantizer.has_zero
    return decoded(parameter.data, name, has_zero).flatten()[: shape.numel()].view(shape)


def assert_near(actual, expected):
    """Asserts closeness, allowing for sums that were rounded to the actual dtype a few times."""
    assert actual.shape == expected.shape
    error = (actual.double() - expected).abs().max() / expected.abs().max()
    assert error <= max(2 * torch.finfo(actual.dtype).eps, 1e-5)
