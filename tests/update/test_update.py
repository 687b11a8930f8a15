"""The two-pass update with each form of state, in memory and on disk. The grid has the rest."""

import pytest

from ..parts.runs import on_two_ranks
from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from ..support.releases import needs_release
from . import runs

WITH_FILES = needs_release(">=0.13")
WITH_BF16_MASTERS = needs_release(">=0.18.3")
ON_DISK = pytest.param("3 nvme nvme", marks=WITH_FILES)
EVERYWHERE = (pytest.mark.by_system, pytest.mark.by_release)


@pytest.mark.parametrize(
    ("place", "bits", "bf16"),
    [
        pytest.param("2 cpu", 8, None, marks=EVERYWHERE),
        ("2", 8, None),
        ("0", 8, {"enabled": True}),
        pytest.param("3 cpu", 8, runs.BF16_MASTERS, marks=WITH_BF16_MASTERS),
        pytest.param("3 nvme nvme", None, None, marks=WITH_FILES),
        pytest.param("3 nvme nvme", 8, None, marks=(WITH_FILES, *EVERYWHERE)),
        pytest.param("3 nvme", 8, runs.BF16_MASTERS, marks=WITH_BF16_MASTERS),
    ],
)
def test_it_follows_torch_and_resumes_exactly(tmp_path, place, bits, bf16):
    in_fresh_process(runs.follow_and_resume, tmp_path, place, bits, bf16)


@pytest.mark.cuda
@pytest.mark.parametrize("place", ["2", "2 cpu", "3 cpu", "3 nvme nvme"])
def test_it_does_so_beside_a_gpu(tmp_path, place):
    in_fresh_process(runs.follow_and_resume, tmp_path, place, 8, DS_ACCELERATOR="cuda")


@pytest.mark.cuda
def test_offload_states_moves_8_bit_moments(tmp_path):
    in_fresh_process(runs.move_the_state, tmp_path, DS_ACCELERATOR="cuda")


@linux_only
@pytest.mark.parametrize("place", ["2 cpu", ON_DISK])
def test_it_does_so_on_two_ranks(tmp_path, place):
    in_fresh_process(on_two_ranks, runs.follow_and_resume, tmp_path, place, 8)


@WITH_FILES
@pytest.mark.parametrize(
    "places",
    [["2 cpu", "2", "2 cpu"], ["3 cpu", "3 nvme", "3 nvme nvme"], ["3 nvme", "3 nvme", "3 cpu"]],
)
def test_a_checkpoint_loads_into_the_other_form(tmp_path, places):
    in_fresh_process(runs.change_form, tmp_path, places)


@needs_release(">=0.20")
@pytest.mark.parametrize("place", ["2 cpu", "3 cpu", "3 nvme"])
def test_8_bits_convert_to_a_universal_checkpoint(tmp_path, place):
    in_fresh_process(runs.through_universal, tmp_path, place)


@needs_release(">=0.15.3")
@pytest.mark.parametrize("place", ["2 cpu", "3 cpu", "3 nvme"])
def test_the_safe_functions_reach_gradients_and_8_bit_moments(tmp_path, place):
    in_fresh_process(runs.reach_the_state, tmp_path, place)


@pytest.mark.by_release
def test_weights_that_are_released_before_backward_come_back(tmp_path):
    in_fresh_process(runs.release_between_the_passes, tmp_path)


@WITH_BF16_MASTERS
@pytest.mark.parametrize("place", ["2", "2 cpu", "3 nvme"])
def test_bfloat16_masters_take_small_steps(tmp_path, place):
    in_fresh_process(runs.take_small_steps, tmp_path, place)


@WITH_FILES
def test_a_step_that_the_disk_cuts_short_is_neither_saved_nor_continued(tmp_path):
    in_fresh_process(runs.fail_halfway, tmp_path)


@needs_release(">=0.20.2")
def test_8_bits_are_refused_where_they_would_not_hold(tmp_path):
    in_fresh_process(runs.refuse_8_bits, tmp_path)


@pytest.mark.by_release
def test_the_settings_are_read_as_typed_or_refused(tmp_path):
    in_fresh_process(runs.read_as_typed, tmp_path)


@WITH_FILES
def test_weights_that_are_changed_reach_their_masters_on_disk(tmp_path):
    in_fresh_process(runs.change_weights, tmp_path)


def _peak(folder, place, more):
    return runs.peak_for_each_weight(folder, place, **more)


@linux_only
@pytest.mark.parametrize(
    ("place", "more", "needed"),
    [
        ("2 cpu", {}, 16),
        ("3 cpu", {}, 16),
        ("2 cpu", {"bf16": runs.BF16_MASTERS, "params": {"state_bits": 8}}, 6),
        ("3 nvme nvme", {}, 4),
    ],
)
def test_the_peak_is_what_the_job_needs(tmp_path, place, more, needed):
    """Beside that, the heap may keep as much as the gradients that backward() has freed."""
    assert in_fresh_process(_peak, tmp_path, place, more) < needed + 3
