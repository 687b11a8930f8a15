"""An accident in zero_to_fp32 or ds_to_universal leaves the earlier output or the new one."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from _deepwheel.compat.checkpoints.workspace import replacing
from _deepwheel.compat.locks import Lock

from ..features.networks import on_ranks
from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from ..support.releases import needs_release
from . import outputs
from .operations import die
from .runs import NEW, on_first_rank


@pytest.mark.by_system
def test_an_export_over_an_earlier_one(tmp_path):
    on_ranks(1, outputs.export_through_accidents, tmp_path)


@needs_release(">=0.12.5")
def test_a_conversion_over_an_earlier_one(tmp_path):
    on_ranks(1, outputs.convert_through_accidents, tmp_path)


@needs_release(">=0.12.5")
def test_a_conversion_keeps_its_input(tmp_path):
    on_ranks(1, outputs.convert_in_place, tmp_path)


def export_on_every_rank(folder):
    outputs.save_both(folder)
    for tag in ("old", "new") * 3:
        outputs.export(folder, tag)
        on_first_rank(lambda: None)
    assert outputs.exported_step(folder / "out") == NEW


def test_every_rank_may_export_to_one_folder(tmp_path):
    on_ranks(2, export_on_every_rank, tmp_path)


@pytest.mark.by_system
def test_writers_of_one_file_take_turns(tmp_path):
    (counter := tmp_path / "count").write_text("0")

    def add_one(_):
        with replacing(counter) as staged:
            staged.write_text(str(int(counter.read_text()) + 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add_one, range(200)))
    assert counter.read_text() == "200"


def fork_and_die(path):
    Lock(path)
    if os.fork() == 0:
        time.sleep(4)
        os._exit(0)
    die()


def take_over(path):
    holder = multiprocessing.get_context("fork").Process(target=fork_and_die, args=[path])
    holder.start()
    os.waitpid(holder.pid, 0)
    Lock(path, patience=2).release()


@linux_only
def test_a_worker_that_outlives_the_converter_holds_no_lock(tmp_path):
    in_fresh_process(take_over, tmp_path / "lock")
