"""Compares async_io's CRC-32 functions with zlib, and checks what they refuse."""

import random
import zlib
from pathlib import Path

import pytest
import torch
from _deepwheel.native import library
from _deepwheel.ops import async_io

from ..support.machine import linux_only

pytestmark = pytest.mark.by_system
GUARD = 0x5A


def calls():
    return library.info().checksum_calls


def random_bytes(generator, count):
    return torch.frombuffer(bytearray(generator.randbytes(count + 1)), dtype=torch.uint8)[:count]


@pytest.fixture(params=library.info().instruction_sets)
def _each_instruction_set(request, monkeypatch):
    monkeypatch.setenv("DEEPWHEEL_ISA", request.param)
    library.instruction_set.cache_clear()
    yield
    library.instruction_set.cache_clear()


@pytest.mark.usefixtures("_each_instruction_set")
def test_any_length_alignment_and_carried_crc_agrees_with_zlib():
    generator, before = random.Random(1), calls()
    lengths = [*range(600), *(generator.randrange(1 << 18) for _ in range(40)), (1 << 22) + 1]
    for length in lengths:
        skew, start = generator.randrange(64), generator.randrange(64)
        source = random_bytes(generator, skew + length)[skew:]
        crc = generator.choice([0, 2**32 - 1, generator.getrandbits(32)])
        expected = zlib.crc32(source.numpy(), crc)
        assert async_io.crc32(source, crc) == expected
        wanted = torch.full((length + 128,), GUARD, dtype=torch.uint8)
        wanted[start : start + length] = source
        for nt in (False, True):
            memory = torch.full_like(wanted, GUARD)
            assert async_io.copy_crc32(memory[start : start + length], source, crc, nt) == expected
            assert torch.equal(memory, wanted)
    assert calls() - before == 3 * len(lengths)


def test_the_defaults_and_keywords_are_deepspeeds():
    data = torch.tensor([*b"123456789"], dtype=torch.uint8)
    assert async_io.crc32(data=data.view(3, 3)) == 0xCBF43926
    assert async_io.crc32(data[4:], crc=async_io.crc32(data[:4])) == 0xCBF43926
    assert async_io.copy_crc32(dst=torch.empty_like(data), src=data, nt=True) == 0xCBF43926


@linux_only
def test_has_fast_crc32_agrees_with_the_kernel():
    flags = Path("/proc/cpuinfo").read_text("utf-8").split()
    assert async_io.has_fast_crc32() is ("pclmulqdq" in flags or "crc32" in flags)


def ones(count=8, dtype=torch.uint8, device="cpu"):
    return torch.ones(count, dtype=dtype, device=device)


def with_storage_of(size):
    (tensor := ones()).untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: b"12345678", TypeError, "must be a tensor, not bytes"),
        (lambda: ones(2, torch.float32), TypeError, "is torch.float32, but must be uint8"),
        (lambda: ones(device="meta"), ValueError, "is on the meta device"),
        pytest.param(lambda: ones(device="cuda"), ValueError, "is on cuda", marks=pytest.mark.cuda),
        (lambda: ones().to_sparse(), TypeError, "is not dense"),
        (lambda: ones(16)[::2], ValueError, "is not contiguous"),
        (lambda: ones(1).expand(8), ValueError, "is not contiguous"),
        (lambda: with_storage_of(0), ValueError, "has had its storage freed"),
        (lambda: with_storage_of(7), ValueError, "reaches past the end of its storage"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(make, error, message):
    good, before = torch.zeros(8, dtype=torch.uint8), calls()
    with pytest.raises(error, match=f"^data {message}"):
        async_io.crc32(make())
    with pytest.raises(error, match=f"^src {message}"):
        async_io.copy_crc32(good, make())
    with pytest.raises(error, match=f"^dst {message}"):
        async_io.copy_crc32(make(), good)
    assert (good.any().item(), calls()) == (False, before)


@pytest.mark.parametrize(
    ("dst", "src", "crc", "error", "message"),
    [
        (slice(0, 4), slice(8, 13), 0, ValueError, "dst has 4 bytes, but src has 5"),
        (slice(0, 8), slice(7, 15), 0, ValueError, "overlap in memory. Clone src"),
        (slice(7, 15), slice(0, 8), 0, ValueError, "overlap in memory. Clone src"),
        (slice(0, 8), slice(8, 16), -1, ValueError, "crc is -1, but must be from 0"),
        (slice(0, 8), slice(8, 16), 2**32, ValueError, "crc is 4294967296"),
        (slice(0, 8), slice(8, 16), 2**70, ValueError, "but must be from 0"),
        (slice(0, 8), slice(8, 16), 1.0, TypeError, "crc must be an integer, not float"),
    ],
)
def test_a_bad_copy_writes_nothing(dst, src, crc, error, message):
    memory = torch.arange(16, dtype=torch.uint8)
    with pytest.raises(error, match=message):
        async_io.copy_crc32(memory[dst], memory[src], crc)
    assert memory.tolist() == [*range(16)]
