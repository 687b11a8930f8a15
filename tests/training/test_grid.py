"""Training reaches plain torch's weights, for every pair of settings and on every release."""

import pytest

from deepwheel.release.matrix import RELEASES

from .grid import cells
from .grid.faults import CORE
from .grid.run import require_right

ACCELERATORS = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def our_wheel(version):
    from ..support import installs  # Only the development environment has what it imports.

    return installs.our_wheel(version)


@pytest.mark.parametrize("seed", range(3))
def test_the_cells_cover_every_pair(seed):
    chosen = [vars(cell) for cell in cells.covering(seed)]
    assert all(map(cells.can_meet, chosen))
    assert set().union(*map(cells.pairs_in, chosen)) == cells.all_pairs()


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_pair(tmp_path, accelerator, ranks):
    chosen = [cell for cell in cells.covering() if cell.ranks == ranks]
    require_right(chosen, tmp_path, DS_ACCELERATOR=accelerator)


def test_the_core(tmp_path):
    require_right(CORE, tmp_path)


@pytest.mark.parametrize(
    ("place", "remedy"), [("2", "reduce_bucket_size to at least"), ("1", "without overlap_comm")]
)
def test_ranks_that_run_different_layers_past_one_bucket_are_refused(tmp_path, place, remedy):
    cell = cells.Cell(place, weights="routed", tuning="overlap", ranks=2)
    with pytest.raises(AssertionError, match=f"RuntimeError: The ranks ran different.*{remedy}"):
        require_right([cell], tmp_path)


@pytest.mark.slow(group="grid")
@pytest.mark.parametrize("version", [each.version for each in RELEASES[1:]])
def test_every_pair_on_an_older_release(tmp_path, version):
    require_right(cells.covering(), tmp_path, path=our_wheel(version))


@pytest.mark.cuda
def test_the_core_on_the_oldest_release_with_a_gpu(tmp_path):
    chosen = [cell for cell in CORE if cell.ranks == 1]
    require_right(chosen, tmp_path, path=our_wheel(RELEASES[-1].version), DS_ACCELERATOR="cuda")
