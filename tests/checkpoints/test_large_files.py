"""Large tensors, which our own code writes and reads, come back as torch.load gives them."""

import gc
import random
import weakref
import zipfile
from unittest import mock

import pytest
import torch
from _deepwheel.compat.checkpoints import checksums, reading, storages

from ..support.machine import linux_only

pytestmark = pytest.mark.by_system


def views_of_large_storages(seed):
    dice, found = random.Random(seed), []
    for dtype in (torch.uint8, torch.bfloat16, torch.float64):
        size = dice.choice([1, 1, 5]) * storages.LARGE // dtype.itemsize + dice.randrange(-3, 99)
        whole = torch.randint(200, (size,), generator=torch.manual_seed(seed)).to(dtype)
        found += [whole, whole[dice.randrange(size) :: dice.randrange(1, 9)], torch.ones(3)]
    return found


@pytest.mark.parametrize("seed", range(4))
def test_values_and_shared_memory(tmp_path, seed):
    reading.CarefulTorch.save(
        state := views_of_large_storages(seed), str(path := tmp_path / "é.pt")
    )
    reader = storages.StorageReader
    with mock.patch.object(reader, "_read", autospec=True, side_effect=reader._read) as read:
        loaded = reading.load(path, [None, "cpu", lambda storage, _: storage, {}][seed])
    assert read.call_count == sum(each.nbytes >= storages.LARGE for each in state[::3]) > 0
    with path.open("rb") as file:
        torch.testing.assert_close((loaded, torch.load(file)), (state, state), rtol=0, atol=0)
    for whole, view in zip(loaded[::3], loaded[1::3]):
        assert whole.untyped_storage().data_ptr() == view.untyped_storage().data_ptr()
        whole.untyped_storage().resize_(0)  # ZeRO frees memory in this way.


def test_the_memory_is_freed_without_a_collection(tmp_path):
    torch.save(torch.ones(storages.LARGE), path := tmp_path / "file.pt")
    gc.disable()
    try:
        memory = weakref.ref(reading.load(path).untyped_storage())
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("change", ["compressed", "big-endian"])
def test_other_layouts_are_left_to_torch(tmp_path, change):
    torch.save(values := torch.arange(storages.LARGE, dtype=torch.int32), tmp_path / "first.pt")
    method = zipfile.ZIP_DEFLATED if change == "compressed" else zipfile.ZIP_STORED
    swapped = {"first/byteorder": b"big", "first/data/0": values.numpy().byteswap().tobytes()}
    with (
        zipfile.ZipFile(tmp_path / "first.pt") as old,
        zipfile.ZipFile(tmp_path / "second.pt", "w", method, compresslevel=1) as new,
    ):
        for name in old.namelist():
            is_swapped = change == "big-endian" and name in swapped
            new.writestr(name, swapped[name] if is_swapped else old.read(name))
    assert torch.equal(reading.load(tmp_path / "second.pt"), values)


@pytest.mark.slow(group="checkpoints")
@linux_only
def test_a_file_past_4_gib(tmp_path):
    values = torch.zeros(2**32 + 5, dtype=torch.uint8)
    values[-3:] = 7
    reading.CarefulTorch.save([values, torch.ones(storages.LARGE)], str(path := tmp_path / "f.pt"))
    del values
    try:
        assert reading.check(path, checksums.seal(path, "01")) == "01"
        for load in (reading.load, lambda path: torch.load(path, mmap=True)):
            first, second = load(path)
            assert (first[-4:].tolist(), second.sum()) == ([0, 7, 7, 7], storages.LARGE)
            del first
    finally:
        path.unlink()
