"""ZenFlow's overlap_step, and the thread that it runs on."""

import os
import threading

import pytest
import torch

from deepwheel.runtime.compat.features.worker import Worker

from ..support.machine import linux_only
from ..support.processes import CONTEXT, in_fresh_process
from ..support.releases import needs_release
from . import overlap_runs
from .networks import on_ranks

pytestmark = needs_release(">=0.17.5")


def overlap_and_resume(folder):
    overlap_runs.train_while_the_worker_is_held(folder)
    overlap_runs.follow_all(folder, ["stage 1", "stage 3"])


@pytest.mark.by_system
def test_an_update_overlaps_training_and_resumes(tmp_path):
    on_ranks(1, overlap_and_resume, tmp_path)


def follow_on_one_thread(folder):
    torch.set_num_threads(1)  # Ranks whose idle threads spin slow each other down.
    for name in ("stage 2", "stage 3"):
        overlap_runs.follow_and_resume_briefly(folder / name, *overlap_runs.RUNS[name])


@linux_only
def test_two_ranks_follow_torch_and_resume(tmp_path):
    on_ranks(2, follow_on_one_thread, tmp_path)


def test_what_happens_while_an_update_is_in_flight(tmp_path):
    checks = (
        overlap_runs.recover_from_a_failure,
        overlap_runs.keep_a_change_for_an_idle_layer,
        overlap_runs.keep_weights_that_are_set_meanwhile,
        overlap_runs.load_a_checkpoint_from_before_the_worker,
        overlap_runs.resume_with_the_default_settings,
    )
    on_ranks(1, overlap_runs.do_all, tmp_path, *checks)


def run_on_a_gpu(folder):
    import deepspeed

    deepspeed.init_distributed()
    overlap_runs.follow_all(folder, ["stage 2"])


@pytest.mark.cuda
def test_an_update_overlaps_training_on_a_gpu(tmp_path):
    in_fresh_process(run_on_a_gpu, tmp_path, DS_ACCELERATOR="cuda")


def fork_and_exit_with_jobs_running(folder):
    worker, is_forking = Worker(threads=1), threading.Event()
    os.register_at_fork(before=is_forking.set)  # It runs ahead of the hooks registered earlier.
    job = worker.submit(lambda: is_forking.wait(60) and (folder / "before").write_text("1"))
    if not (child := os.fork()):
        try:
            if job.done():
                worker.submit((folder / "child").touch).result(60)
        finally:
            os._exit(0)
    os.waitpid(child, 0)

    def after_the_main_thread():
        threading.main_thread().join()
        worker.submit((folder / "late").touch).result(60)

    worker.submit((folder / "last").touch)
    threading.Thread(target=after_the_main_thread).start()


@linux_only
def test_the_worker_serves_a_forked_child_and_an_exiting_process(tmp_path):
    process = CONTEXT.Process(target=fork_and_exit_with_jobs_running, args=(tmp_path,))
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert {each.name for each in tmp_path.iterdir()} == {"before", "child", "last", "late"}
