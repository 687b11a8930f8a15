"""Saves to odd places, beside other programs and jobs, and with each writer and stage."""

import itertools
import os
import signal
import stat
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from _deepwheel.compat.checkpoints import durable, workspace

from ..features.networks import on_ranks
from ..parts import pipeline
from ..support.machine import linux_only
from ..support.processes import run
from ..support.releases import needs_release
from . import runs
from .operations import Fault, contents, names_in, watched, write_out
from .runs import NEW, OLD


def every_writer(folder, writers):
    for writer, stage in itertools.product(writers, range(4)):
        saved = folder / f"{writer}-{stage}"
        runs.save(runs.train(runs.engine_for(writer, stage), OLD), saved)
        assert runs.resume(runs.engine_for(stage=stage, seed=1), saved) == OLD
        assert runs.resume(runs.engine_for(writer, stage, seed=1), saved) == OLD


@needs_release(">=0.17.1")
@pytest.mark.parametrize(
    ("ranks", "writers"), [(1, list(runs.WRITERS)), (2, ["decoupled", "replica"])]
)
def test_every_writer_at_every_stage(tmp_path, ranks, writers):
    on_ranks(ranks, every_writer, tmp_path, writers)


class Experts(torch.nn.Module):
    def __init__(self, seed):
        from deepspeed.moe.layer import MoE

        super().__init__()
        torch.manual_seed(seed)
        self.layer = MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2)
        for each in self.parameters():
            torch.nn.init.normal_(each)


def split_models(folder):
    """Experts and pipeline stages write further files, on ranks of their own."""
    import deepspeed

    settings = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}}

    def experts(seed, writer):
        config = {**settings, **runs.WRITERS[writer]}
        return deepspeed.initialize(model=Experts(seed + dist.get_rank()), config=config)[0]

    def stages(seed, writer):
        return pipeline.pipeline({**settings, **runs.WRITERS[writer]}, stages=2)

    deepspeed.init_distributed()
    for make, writer in itertools.product((experts, stages), ("default", "replica", "decoupled")):
        first, second = make(0, writer), make(7, writer)
        for each in second.parameters():
            each.data.zero_()
        runs.save(first, folder / "saved")  # over the other kind's files
        second.load_checkpoint(str(folder / "saved"))
        torch.testing.assert_close(second.module.state_dict(), first.module.state_dict())
        names = " ".join(names_in(folder / "saved/last"))
        assert ("expert" in names, "layer_00-" in names) == (make is experts, make is stages)
        dist.barrier()


@needs_release(">=0.17.1")
def test_experts_and_pipelines(tmp_path):
    on_ranks(2, split_models, tmp_path)


def odd_places(folder):
    engine, other = runs.train(runs.engine_for(), OLD), runs.engine_for(seed=1)
    saved = folder / "a földer" / "[1]"
    for tag in ("", ".", "a/b", 7, "../beside", str(folder / "absolute"), "ü 1") * 2:
        runs.save(engine, folder / "a földer", tag)
        assert runs.resume(other, folder / "a földer") == OLD
    engine.save_checkpoint(saved, save_latest=False)
    assert sorted(each.name for each in saved.glob("[!z]*")) == ["global_step2"]
    assert not runs.hidden_in(folder)

    (file := folder / "file").write_text("kept")
    for place in ((file, "tag"), (folder, "file")):
        with pytest.raises(
            OSError, match=r"Could not save .*file.* A file is where a folder must be"
        ):
            runs.save(engine, *place)
    with pytest.raises(ValueError, match="save_dir is ''"):
        engine.save_checkpoint("")
    with pytest.raises(Exception, match=r"(?i)pickle|local object"):
        runs.save(engine, folder / "a földer", "7", client_state={"function": lambda: 0})
    assert (file.read_text(), runs.hidden_in(folder)) == ("kept", [])
    assert runs.resume(other, folder / "a földer", 7) == OLD


@pytest.mark.by_system
@pytest.mark.by_release
def test_odd_tags_and_folders(tmp_path):
    on_ranks(1, odd_places, tmp_path)


def links_and_modes(folder):
    engine, saved = runs.train(runs.engine_for(), OLD), folder / "saved"
    (real := folder / "other disk").mkdir(0o700)
    saved.mkdir()
    (saved / "link").symlink_to(real)
    for tag in ("link", "plain"):
        runs.save(engine, saved, tag)
        (model := saved / tag / "mp_rank_00_model_states.pt").chmod(0o600)
        (saved / tag).chmod(0o700)
        (saved / tag / "zero_pp_rank_3_mp_rank_00_optim_states.pt").write_text("of more ranks")
        runs.save(engine, saved, tag)
        assert [stat.S_IMODE(each.stat().st_mode) for each in (model, model.parent)] == [
            0o600,
            0o700,
        ]
        assert len(list(model.parent.iterdir())) == 3
    assert (saved / "link").is_symlink()
    os.chdir(saved / "plain")
    runs.save(engine, "..", "plain")
    assert Path("mp_rank_00_model_states.pt").exists()
    with (
        mock.patch.object(os, "access", lambda path, mode: path != model),
        pytest.raises(OSError, match=r"read-only \(.*model_states"),
    ):
        runs.save(engine, saved, "plain")


@linux_only
def test_links_permissions_and_stale_files(tmp_path):
    on_ranks(1, links_and_modes, tmp_path)


def held_files(folder):
    """Windows refuses to move a file that is open. Elsewhere a mock refuses for it."""
    engine, other, saved = runs.train(runs.engine_for(), OLD), runs.engine_for(seed=1), folder / "s"
    runs.save(engine, saved)
    (saved / "last/log.txt").write_text("open all the while")
    runs.train(engine, NEW - OLD)
    [path] = saved.glob("last/*optim_states.pt")
    held, real = path.open("rb"), Path.replace

    def replace(source, destination):
        if Path(source) == path and not held.closed:
            raise PermissionError(13, "The file is in use", str(source))
        real(source, destination)

    with (
        (saved / "last/log.txt").open("a"),
        mock.patch.object(Path, "replace", real if sys.platform == "win32" else replace),
    ):
        with (
            mock.patch.object(durable, "PATIENCE_SECONDS", 0.2),
            pytest.raises(OSError, match=f"{path.name}.* no other program has it open"),
        ):
            runs.save(engine, saved)
        assert not runs.hidden_in(saved)
        assert runs.resume(other, saved) == OLD
        threading.Timer(1, held.close).start()
        runs.save(engine, saved)
    assert runs.resume(other, saved) == NEW


@pytest.mark.by_system
def test_a_scanner_holds_a_file(tmp_path):
    on_ranks(1, held_files, tmp_path)


def weights_alone(folder):
    gathering = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    for engine in (runs.engine_for(), runs.engine_for(zero_optimization=gathering)):
        saved = folder / f"stage{engine.zero_optimization_stage()}"
        assert runs.train(engine, OLD).save_16bit_model(str(saved))
        old, plain, seen = contents(saved), runs.model(1, runs.NARROW), set()
        runs.train(engine, NEW - OLD)
        for at in itertools.count():
            runs.remove(saved)
            write_out(old, saved)
            with watched(fault := Fault(at, mock.Mock(side_effect=OSError(5, "I/O error")), True)):
                try:
                    engine.save_16bit_model(str(saved))
                except OSError as error:
                    message = str(error)
                else:
                    message = None
            assert message is None or "pytorch_model.bin" in message
            plain.load_state_dict(torch.load(saved / "pytorch_model.bin"))
            seen.add(round(runs.loss_of(plain).item(), 4))
            engine.save_16bit_model(str(saved))
            assert names_in(saved) == ["pytorch_model.bin"]
            if not fault.has_struck:
                break
        assert seen == {round(runs.reference(runs.NARROW)[step], 4) for step in (OLD, NEW)}


@pytest.mark.by_system
@pytest.mark.by_release
def test_save_16bit_model_is_atomic(tmp_path):
    on_ranks(1, weights_alone, tmp_path)


def interruptions_and_other_jobs(folder):
    engine, other, saved = runs.train(runs.engine_for(), OLD), runs.engine_for(seed=1), folder / "s"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        watched(Fault(8, lambda: signal.raise_signal(signal.SIGINT))),
        pytest.raises(KeyboardInterrupt),
    ):
        runs.save(engine, saved)
    assert runs.resume(other, saved) == OLD

    (live := workspace.Workspace(saved.resolve() / "last")).open()
    live.staged.write_text("half written")
    runs.save(engine, saved, "another")
    with (
        mock.patch.object(durable, "PATIENCE_SECONDS", 0.1),
        pytest.raises(OSError, match=r"Another save is writing it.* tag of its own"),
    ):
        runs.save(engine, saved)
    assert live.staged.read_text() == "half written"


@pytest.mark.by_system
def test_ctrl_c_and_a_second_job(tmp_path):
    on_ranks(1, interruptions_and_other_jobs, tmp_path)


def in_the_background(folder):
    engine, saved, go_on = runs.engine_for("decoupled"), folder / "saved", threading.Event()
    engine.module.register_buffer("seen", torch.zeros(1))
    state, real = {"losses": [1], "average": torch.zeros(3)}, engine.checkpoint_engine.save
    engine.checkpoint_engine.save = lambda *args: (go_on.wait(60), real(*args))
    runs.train(engine, OLD).save_checkpoint(str(saved), "last", state)
    assert not (saved / "latest").exists()
    (saved / "last/notes.txt").write_text("added meanwhile")
    for changed in (engine.module.seen, state["average"]):
        changed += 1
    state["losses"].append(2)
    threading.Timer(0.3, go_on.set).start()
    runs.train(engine, 1)  # The step waits for the save.
    assert (saved / "latest").exists()
    assert (saved / "last/notes.txt").exists()
    loaded = engine.load_checkpoint(str(saved))[1]
    assert (loaded["losses"], loaded["average"].sum(), engine.module.seen) == ([1], 0, 0)
    assert runs.resume(engine, saved) == OLD

    with mock.patch.object(engine.checkpoint_engine, "save", side_effect=OSError(28, "No space")):
        engine.save_checkpoint(str(saved), "last")
    with pytest.raises(OSError, match="No space"):
        runs.train(engine, 1)
    assert runs.train(engine, 1).global_steps == OLD + 4  # That step was made.
    assert runs.resume(engine, saved) == OLD

    mock_writer = runs.engine_for(checkpoint={"writer": {"type": "mock"}})
    mock_writer.save_checkpoint(str(saved), "last")
    assert runs.resume(engine, saved) == OLD


@needs_release(">=0.17.1")
@pytest.mark.by_system
def test_the_decoupled_writer_saves_the_state_of_its_call(tmp_path):
    on_ranks(1, in_the_background, tmp_path)


PUBLISH = """
import sys
from pathlib import Path
from _deepwheel.compat.checkpoints.workspace import Workspace, recover
from tests.checkpoints.operations import Fault, die, watched

folder, at, *names = sys.argv[1:]
with watched(Fault(int(at), die)):
    recover(Path(folder))
    if names:
        (workspace := Workspace(Path(folder))).open()
        workspace.make_staged_folder()
        for name in names:
            (workspace.staged / name).write_text("new")
        workspace.publish_folder()
        workspace.close()
"""


@pytest.mark.by_system
@pytest.mark.slow(group="checkpoints")
def test_a_kill_while_files_are_replaced_and_another_while_they_are_recovered(tmp_path):
    """It needs neither fork nor torch, so that Windows can afford a process for each kill."""
    names = ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"]
    old = {Path("last", name): b"old" for name in (*names, "notes.txt")}
    seen = set()
    for at in itertools.count():
        write_out(old, saved := tmp_path.resolve() / str(at))
        killed = run(sys.executable, "-c", PUBLISH, saved / "last", at, *names, check=False)
        assert not killed.stderr
        if (saved / "last" / names[0]).exists():  # Stock would load it as it is.
            assert len({(saved / "last" / name).read_text() for name in names}) == 1
        else:
            assert run(sys.executable, "-c", PUBLISH, saved / "last", 2, check=False).returncode
        workspace.recover(saved / "last")
        seen.add(tuple((saved / "last" / name).read_text() for name in (*names, "notes.txt")))
        workspace.clear_leftovers(saved)
        assert names_in(saved) == ["last"]
        if killed.returncode == 0:
            break
    assert seen == {("old", "old", "old"), ("new", "new", "old")}
