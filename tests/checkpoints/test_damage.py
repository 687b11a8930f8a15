"""A checkpoint that is not as it was saved is refused by name, before any weight changes."""

import random
import re
import shutil
import zipfile

import pytest
import torch
import torch.distributed as dist
from _deepwheel.compat.checkpoints import checksums, reading
from _deepwheel.native import library

from ..features.networks import on_ranks
from ..support.releases import is_release, needs_release
from . import runs
from .runs import NEW, OLD, on_first_rank

MANIFEST = "deepwheel_checksums.json"


def zero(path, start, count=4096):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(min(count, path.stat().st_size - start)))


def shorten(path):
    path.write_bytes(path.read_bytes()[:-100])


HARMS = {
    "start": lambda path: zero(path, 0, 64),
    "middle": lambda path: zero(path, path.stat().st_size // 2, 512),
    "end": lambda path: zero(path, max(0, path.stat().st_size - 8192), 8192),
    "short": shorten,
    "empty": lambda path: path.write_bytes(b""),
    "gone": lambda path: path.unlink(),
}


def harm_each_file(folder, writer, stage, on_disk):
    engine = runs.train(runs.engine_for(writer, stage, swap=on_disk and folder / "swap"), OLD)
    runs.save(engine, saved := folder / "saved")
    runs.train(engine, 1)
    files = sorted(each for each in (saved / "last").rglob("*") if each.suffix in (".pt", ".swp"))
    assert len(files) >= 1 + (stage > 0) + 3 * on_disk
    for path in files:
        whole = path.read_bytes()
        for harm in HARMS.values():
            on_first_rank(harm, path)
            with pytest.raises((ValueError, FileNotFoundError), match=re.escape(path.name)):
                engine.load_checkpoint(str(saved))
            on_first_rank(path.write_bytes, whole)
    assert runs.train(engine, 2).global_steps == OLD + 3  # Nothing has changed.
    assert runs.resume(engine, saved) == OLD


@pytest.mark.parametrize(
    ("writer", "stage", "on_disk", "ranks"),
    [
        pytest.param("default", 2, False, 1, marks=pytest.mark.by_release),
        pytest.param("default", 3, True, 1, marks=[needs_release(">=0.13"), pytest.mark.by_system]),
        pytest.param("fast", 0, False, 1, marks=needs_release(">=0.17.1")),
        pytest.param("no-zip", 3, False, 2, marks=needs_release(">=0.17.1")),
    ],
)
def test_each_file_is_checked(tmp_path, writer, stage, on_disk, ranks):
    on_ranks(ranks, harm_each_file, tmp_path, writer, stage, on_disk)


@pytest.mark.parametrize("kind", ["zip", "no crcs", "no zip"])
def test_no_changed_bit_changes_what_is_loaded(tmp_path, kind):
    state, path = {"a": torch.randn(70), "b": [torch.arange(9), "text", 3]}, tmp_path / "file.pt"
    torch.serialization.set_crc32_options(kind != "no crcs")
    try:
        torch.save(state, path, _use_new_zipfile_serialization=kind != "no zip")
    finally:
        torch.serialization.set_crc32_options(True)
    record, whole, dice = checksums.seal(path, "0123"), path.read_bytes(), random.Random(0)
    calls, refused = library.info().checksum_calls, 0
    for _ in range(600):
        data = bytearray(whole)
        data[dice.randrange(len(data))] ^= 1 << dice.randrange(8)
        path.write_bytes(data)
        try:
            reading.check(path, record)
        except checksums.DamagedCheckpointError as error:
            refused += "file.pt" in str(error)
        else:  # Padding and dates are under no checksum.
            assert str(reading.load(path)) == str(state)
    assert refused > 200
    assert library.info().checksum_calls > calls


def test_a_large_part_is_checked_to_its_end(tmp_path):
    torch.save([torch.ones(5_000_003), torch.ones(4_000_000)], path := tmp_path / "file.pt")
    reading.load(path)
    with zipfile.ZipFile(path) as archive:
        second = archive.getinfo("file/data/1").header_offset
    zero(path, second - 100, 4)
    with pytest.raises(ValueError, match=r"file\.pt is damaged: its part file/data/0"):
        reading.check(path)


def other_changes(folder):
    engine, saved = runs.train(runs.engine_for(), OLD), folder / "saved"
    runs.save(engine, saved, "epoch1")
    runs.save(runs.train(engine, NEW - OLD), saved, "epoch2")
    model, first, second = "mp_rank_00_model_states.pt", saved / "epoch1", saved / "epoch2"

    with pytest.raises(FileNotFoundError, match=r"'epoch_1'. Its tags are 'epoch.', 'epoch.'"):
        engine.load_checkpoint(str(saved), "epoch_1")
    with pytest.raises(FileNotFoundError, match="give its parent, and the tag 'epoch1'"):
        engine.load_checkpoint(str(first), "epoch1")
    assert engine.load_checkpoint(str(folder / "nothing yet")) == (None, None)
    (saved / "latest").write_bytes(b"")
    with pytest.raises(FileNotFoundError, match="Its tags are"):
        engine.load_checkpoint(str(saved))
    (saved / "latest").write_bytes(b"\xef\xbb\xbfepoch1\r\n")
    assert runs.resume(engine, saved) == OLD

    own = (second / model).read_bytes()
    shutil.copy(first / model, second / model)
    with pytest.raises(ValueError, match=f"mix of checkpoints.*{model}"):
        engine.load_checkpoint(str(saved), "epoch2")
    (second / model).write_bytes(own)

    edited = {**torch.load(second / model, weights_only=False), "note": "edited by hand"}
    torch.save(edited, second / model)
    assert engine.load_checkpoint(str(saved), "epoch2")[1]["note"] == "edited by hand"

    (second / MANIFEST).write_bytes(bytes(50))
    with pytest.raises(ValueError, match=f"{MANIFEST} is damaged.*Delete it"):
        engine.load_checkpoint(str(saved), "epoch2")
    (second / MANIFEST).unlink()
    assert runs.resume(engine, saved, "epoch2") == NEW
    zero(second / model, (second / model).stat().st_size // 2, 512)
    with pytest.raises(ValueError, match=f"{model} is damaged"):
        engine.load_checkpoint(str(saved), "epoch2")

    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as export

    [optimizer] = first.glob("*optim_states.pt")
    zero(optimizer, optimizer.stat().st_size // 2, 512)
    with pytest.raises(ValueError, match=f"{optimizer.name} is damaged"):
        export(str(saved), "epoch1")
    for _ in range(2):  # The weights can be had with that file damaged, or without it.
        other = runs.engine_for(seed=5)
        other.load_checkpoint(str(saved), "epoch1", load_module_only=True)
        assert runs.loss_of(other).item() == pytest.approx(runs.reference(runs.NARROW)[OLD])
        optimizer.unlink(missing_ok=True)


@pytest.mark.by_release
def test_wrong_tags_mixes_and_edits(tmp_path):
    on_ranks(1, other_changes, tmp_path)


def one_rank_loads_alone(folder):
    engine = runs.train(runs.engine_for(stage=0), OLD)
    runs.save(engine, folder / "saved")
    if dist.get_rank() == 0:
        assert engine.load_checkpoint(str(folder / "saved"))[0]
    runs.train(engine, 2)

    # Each rank has a disk of its own.
    engine, own = runs.train(runs.engine_for(stage=3), OLD), folder / f"disk{dist.get_rank()}"
    runs.save(engine, own)
    shutil.copytree(own, kept := own.with_suffix(".kept"))
    runs.save(runs.train(engine, NEW - OLD), own)
    files = list((own / "last").glob("*.pt"))
    assert len(files) == 2
    dist.barrier()
    for path in files:  # DeepSpeed wants to see every rank's files.
        shutil.copy(path, folder / f"disk{1 - dist.get_rank()}/last")
    dist.barrier()
    assert runs.resume(engine, own) == NEW
    with pytest.raises(ValueError, match="mix of checkpoints"):
        engine.load_checkpoint(str(kept if dist.get_rank() else own))


def test_ranks_that_share_no_folder_or_load_alone(tmp_path):
    on_ranks(2, one_rank_loads_alone, tmp_path)


def writer_suffixes(folder):
    """Stock's fast writer names its files so when `data_parallel` is set."""
    engine = runs.train(runs.engine_for("replica" if is_release(">=0.17.1") else "default"), OLD)
    runs.save(engine, folder / "saved")
    (folder / "saved/last" / MANIFEST).unlink()
    for path in list((folder / "saved/last").iterdir()):
        path.rename(f"{path}-0.1")
    assert runs.resume(runs.engine_for(seed=1), folder / "saved") == OLD


def test_files_that_carry_their_writers_rank_load(tmp_path):
    on_ranks(1, writer_suffixes, tmp_path)
