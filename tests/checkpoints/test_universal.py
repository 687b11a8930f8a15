"""A universal checkpoint moves a run between memory and disk, ranks and sub-group sizes."""

import pytest

from ..features.networks import on_ranks
from ..parts.universal import convert
from ..support.releases import is_release, needs_release
from . import runs, universal
from .test_damage import zero

pytestmark = needs_release(">=0.14.5")


def resume_everywhere(folder):
    for place in universal.SUB_GROUP_SIZES:
        engine = universal.resume(folder, place)
    engine.save_checkpoint(str(folder), "again")
    (engine := universal.engine_for(folder, place, seed=2)).load_checkpoint(str(folder), "again")
    assert {int(each["step"]) for each in engine.basic_optimizer.state.values()} == {runs.OLD + 3}

    for option in ({"load_module_only": True}, {"load_optimizer_states": False}):
        (engine := universal.loader(folder, "disk")).load_checkpoint(str(folder), **option)
        universal.train(engine, universal.reference(new_optimizer_at=runs.OLD)[runs.OLD :])


def move(folder, saving_ranks, loading_ranks, **options):
    (folder := folder / "C++ (run) [1]").mkdir()
    arguments = (folder, "disk", 3, universal.convert_by_command)
    on_ranks(saving_ranks, universal.save_and_convert, *arguments, **options)
    (folder / "rendezvous").unlink(missing_ok=True)  # The next processes form a new group.
    on_ranks(loading_ranks, resume_everywhere, folder, **options)


def test_two_ranks_on_disk_go_on_as_one(tmp_path):
    move(tmp_path, 2, 1)


@pytest.mark.by_system
@pytest.mark.slow(group="checkpoints")
def test_one_rank_goes_on_as_one(tmp_path):
    move(tmp_path, 1, 1)


def misfits(folder):
    universal.save_and_convert(folder, "all on disk")
    if is_release(">=0.20.4"):
        universal.resume(folder, "disk", is_reversed=True)
    else:
        with pytest.raises(ValueError, match=r"another group.*load_optimizer_states=False"):
            universal.resume(folder, "disk", is_reversed=True)
    with pytest.raises(Exception, match=r"0\.weight.fp32\.pt"):
        universal.resume(folder, "disk", width=runs.WIDE - 2)

    engine = universal.engine_for(folder, "disk", seed=0, checkpoint={"load_universal": True})
    (folder / "universal/zero/4.bias/exp_avg.pt").unlink()
    with pytest.raises(ValueError, match=r"it has no .*4\.bias.exp_avg\.pt"):
        engine.load_checkpoint(str(folder))
    universal.train(engine, universal.reference()[:2])

    zero(copy := max(folder.glob("saved/**/exp_avg-*.swp")), 8192)
    with pytest.raises(ValueError, match=f"{copy.name} is damaged"):
        convert(folder)


@pytest.mark.by_release
def test_what_does_not_fit_is_refused(tmp_path):
    on_ranks(1, misfits, tmp_path)


def from_stage_2(folder):
    universal.save_and_convert(folder, "memory", stage=2)
    universal.resume(folder, "disk")


@needs_release(">=0.20.4")
def test_a_stage_2_run_goes_on_from_disk(tmp_path):
    on_ranks(1, from_stage_2, tmp_path)
