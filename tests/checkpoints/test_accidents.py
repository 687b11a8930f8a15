"""After a fault at any point of a save, there is the old checkpoint or the new one, whole."""

import pytest

from ..features.networks import on_ranks
from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from ..support.releases import needs_release
from . import accidents
from .accidents import Case

SLOW = pytest.mark.slow(group="checkpoints")
WINE = pytest.mark.by_system
EVERYWHERE = (WINE, pytest.mark.by_release)


def cases(*rows):
    def marks_of(case):
        is_newer = case.writer != "default"
        return [needs_release(">=0.17.1" if is_newer else ">=0.13" if case.on_disk else ">0")]

    rows = [row if isinstance(row, tuple) else (row,) for row in rows]
    listed = [
        pytest.param(case, marks=[*more, *marks_of(case)], id=str(case)) for case, *more in rows
    ]
    return pytest.mark.parametrize("case", listed)


CASES = cases(
    (Case("default", 2, "shared"), *EVERYWHERE),
    (Case("fast", 3, "new"), *EVERYWHERE, SLOW),
    (Case("decoupled", 1, "same"), *EVERYWHERE, SLOW),
    (Case("default", 3, "shared", ranks=2), WINE, SLOW),
    (Case("fast", 2, "same", ranks=2), SLOW),
    (Case("decoupled", 3, "shared", ranks=2), SLOW),
    (Case("default", 3, "shared", on_disk=True), SLOW),
    (Case("python", 0, "same"), SLOW),
)


@CASES
def test_each_operation_of_a_save_fails(tmp_path, case):
    on_ranks(case.ranks, accidents.fail_each_operation, tmp_path, case)


@SLOW
@cases(Case("default", 2, "shared"), Case("fast", 3, "shared", ranks=2))
def test_the_disk_goes_away_at_each_operation(tmp_path, case):
    on_ranks(case.ranks, accidents.fail_each_operation, tmp_path, case, True)


@CASES
def test_the_files_as_a_kill_or_a_power_cut_leaves_them(tmp_path, case):
    on_ranks(case.ranks, accidents.copy_at_each_operation, tmp_path, case)


@SLOW
@cases(
    Case("default", 2, "shared"),
    (Case("fast", 3, "same"), WINE),
    (Case("decoupled", 1, "shared"), WINE),
    (Case("default", 3, "shared", ranks=2), WINE),
    Case("fast", 2, "new", ranks=2),
    Case("decoupled", 2, "same", ranks=2),
)
def test_a_kill_at_each_operation_of_a_save(tmp_path, case):
    in_fresh_process(accidents.kill_at_each_operation, tmp_path, case, OMP_NUM_THREADS="1")


@linux_only
@pytest.mark.by_release
@cases(
    *(Case(writer, 2, "same") for writer in ("default", "fast", "decoupled", "fast-no-zip")),
    Case("default", 3, "same", on_disk=True),
)
def test_a_full_disk(tmp_path, case):
    on_ranks(1, accidents.fill_the_disk, tmp_path, case)
