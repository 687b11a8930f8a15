"""The GPU check's runner, with small scripts in place of the real steps."""

import os
import signal
import time
from dataclasses import replace

import psutil
import pytest

from bench import verdicts as bench_verdicts
from tools.gpu_check import plan, report
from tools.gpu_check.steps import Kind, Step

from ..support.machine import linux_only
from .check_rig import finish, output, read_report, script, start, verdicts, wait_until

pytestmark = linux_only

# Leaves a grandchild that has its own session, has lost its parent and ignores polite signals.
LEAVES_A_DAEMON = """
import os, signal, time
if not (child := os.fork()):
    os.setsid()
    if daemon := os.fork():
        print("pids", os.getppid(), daemon)
        os._exit(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(100)
    os._exit(0)
os.waitpid(child, 0)
"""
WAITS = "import time\ndef stuck_here():\n    print('so far')\n    time.sleep(100)\nstuck_here()\n"

# The plugin finds torch among the loaded modules, so this stand-in makes a fault stick.
CASES = """
import os, sys, time, types
import pytest

faults = []
def synchronize():
    if faults:
        raise RuntimeError("an illegal memory access")
cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)

def launch_the_bad_kernel():
    faults.append(1)
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        synchronize()

def test_before(): pass
def test_middle(): {}
def test_after(): {}
"""


def cases_step(folder, middle, after="pass", *options, kind=Kind.TESTS):
    (folder / "test_cases.py").write_text(CASES.format(middle, after), encoding="utf-8")
    command = (*plan.PYTEST, "--disable-plugin-autoload", "test_cases.py", *options)
    return Step("part", "cases", 60, command, kind)


def are_gone(text):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    step, daemon = map(int, text.partition("pids")[2].split()[:2])
    return is_gone(step) and is_gone(daemon)


@pytest.mark.parametrize(
    ("prelude", "cause"),
    [("", "KeyboardInterrupt"), ("import signal; signal.signal(2, signal.SIG_IGN)\n", "Aborted")],
    ids=["in Python", "deaf to SIGINT"],
)
def test_a_time_out_keeps_the_traceback_and_the_next_step_runs(tmp_path, prelude, cause):
    status, text = finish(tmp_path, [script("slow", prelude + WAITS, 2), script("next", "")])
    assert verdicts(text) == {"part: slow": "TIMED OUT", "part: next": "ok"}
    assert status == report.FAILED_STATUS
    assert "in stuck_here" in output(text, "part: slow")
    assert cause in output(text, "part: slow")


def test_a_step_that_ends_leaves_no_process(tmp_path):
    status, text = finish(tmp_path, [script("leaves", LEAVES_A_DAEMON)])
    assert status == 0
    assert are_gone(text)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_leaves_a_whole_report_and_no_process(tmp_path, name):
    steps = [script("done", ""), script("busy", LEAVES_A_DAEMON + WAITS), script("later", "")]
    check = start(tmp_path, steps)
    wait_until(lambda: "so far" in read_report(tmp_path))
    assert not are_gone(read_report(tmp_path))
    os.killpg(check.pid, signal.Signals[name])
    status, text = check.wait(30), read_report(tmp_path)
    assert list(verdicts(text).values()) == ["ok", "cut short", "not reached"]
    assert "so far" in output(text, "part: busy")
    assert f"--steps 2-3 --report {tmp_path}/report-2.txt" in text
    if name == "SIGKILL":
        wait_until(lambda: are_gone(text), 5)
    else:
        assert are_gone(text)
        assert status == report.UNFINISHED_STATUS
        assert f"stopped by {name}" in text
        assert "in stuck_here" in text


def test_one_deadline_holds_for_a_step_that_ignores_every_signal(tmp_path):
    deaf = "import signal\nfor each in (2, 6): signal.signal(each, signal.SIG_IGN)\n"
    began = time.monotonic()
    status, text = finish(tmp_path, [script("deaf", deaf + WAITS), script("later", "")], seconds=9)
    assert time.monotonic() - began < 30  # The step's own limit is 60.
    assert list(verdicts(text).values()) == ["cut short", "not reached"]
    assert "stopped by the deadline" in text
    assert status == report.UNFINISHED_STATUS


def test_a_reader_never_sees_half_a_report(tmp_path):
    check = start(tmp_path, [script("busy", WAITS)])
    wait_until(lambda: read_report(tmp_path))
    with (tmp_path / "report.txt").open(encoding="utf-8") as held:
        before = held.read()
        check.terminate()
        check.wait(30)
        held.seek(0)
        assert held.read() == before != read_report(tmp_path)


@pytest.mark.parametrize(
    ("measurements", "verdict", "status"),
    [
        ("lambda: True", "ok", 0),
        ("lambda: False, lambda: True", "MISSED", report.MISSED_STATUS),
        ("lambda: sys.exit('The results differ'), lambda: False", "FAILED", report.FAILED_STATUS),
    ],
)
def test_a_missed_target_is_not_a_failure(tmp_path, measurements, verdict, status):
    code = "import sys; from bench.verdicts import exit_status\n"
    code += f"sys.exit(exit_status([{measurements}, lambda: not print('the last one ran')]))"
    steps = [script("bench", code, kind=Kind.TIMING), script("next", "", kind=Kind.TIMING)]
    found, text = finish(tmp_path, steps)
    expected = [("part: bench", verdict), ("part: next", "ok")]
    if verdict == "FAILED":
        expected.append(("part: bench, repeated with CUDA_LAUNCH_BLOCKING=1", "FAILED"))
    assert (found, list(verdicts(text).items())) == (status, expected)
    assert "the last one ran" in output(text, "part: bench")


def test_only_a_benchmark_can_miss(tmp_path):
    _, text = finish(tmp_path, [script("other", f"exit({bench_verdicts.MISSED_STATUS})")])
    assert verdicts(text) == {"part: other": "FAILED"}


@pytest.mark.parametrize(
    ("fault", "first", "repeated"),
    [
        ("launch_the_bad_kernel()", "an illegal memory access", "in launch_the_bad_kernel"),
        ("os.kill(os.getpid(), 11)", "Segmentation fault", "in test_middle"),
    ],
    ids=["bad address", "crash"],
)
def test_a_fault_is_repeated_with_blocking_and_spares_later_cases(tmp_path, fault, first, repeated):
    _, text = finish(tmp_path, [cases_step(tmp_path, fault)])
    repeat = "part: cases, repeated with CUDA_LAUNCH_BLOCKING=1"
    assert verdicts(text) == {
        "part: cases": "FAILED",
        repeat: "FAILED",
        "part: cases, remaining cases": "ok",
    }
    assert first in output(text, "part: cases")
    assert "in launch_the_bad_kernel" not in output(text, "part: cases")
    assert repeated in output(text, repeat)
    assert "remaining cases (1 passed)" in text


def test_a_failure_is_in_the_report_before_pytest_ends(tmp_path):
    check = start(tmp_path, [cases_step(tmp_path, "assert 6 * 7 == 41", "time.sleep(100)")])
    wait_until(lambda: "in test_cases.py::test_after" in read_report(tmp_path))
    wait_until(lambda: "assert (6 * 7) == 41" in read_report(tmp_path))
    check.terminate()
    assert check.wait(30) == report.FAILED_STATUS
    assert "in test_after" in output(read_report(tmp_path), "part: cases")


@pytest.mark.parametrize(
    ("middle", "selected", "verdict"),
    [
        ("pass", "middle", "ok"),
        ("assert False", "middle", "FAILED"),
        ("pytest.skip()", "middle", "skipped"),
        ("pass", "renamed", "FAILED"),
    ],
)
def test_a_kernel_passes_only_if_its_case_does(tmp_path, middle, selected, verdict):
    step = cases_step(tmp_path, middle, "pass", f"--select={selected}", kind=Kind.KERNEL)
    _, text = finish(tmp_path, [replace(step, kernels=("adam_update",))])
    lines = {words[0]: words[1] for words in map(str.split, text.splitlines()) if words[1:]}
    assert (lines["adam_update"], lines["lion_update"]) == (verdict, "-")


def test_steps_share_the_machine_but_a_timing_has_it_alone(tmp_path):
    def meets(own, other):
        return script(
            own,
            f"import os, time; open('{own}.up', 'w'); open('{own}.met', 'w')\n"
            f"while not os.path.exists('{other}.met'): time.sleep(0.01)\n"
            f"time.sleep(0.5); os.remove('{own}.up')",
            seconds=20,
        )

    alone = "import glob, time\nfor _ in range(20): assert not glob.glob('*.up'); time.sleep(0.05)"
    steps = [meets("a", "b"), meets("b", "a"), script("timing", alone, kind=Kind.TIMING)]
    status, text = finish(tmp_path, [*steps, meets("c", "a")], jobs=4)
    assert status == 0, text


def test_a_step_waits_for_what_it_needs_and_is_skipped_if_that_fails(tmp_path):
    steps = [
        script("build", "import time; time.sleep(0.5); open('built', 'w')"),
        script("use", "open('built'); exit(1)", needs=("part: build",)),
        script("last", "", needs=("part: use",)),
    ]
    _, text = finish(tmp_path, steps, jobs=3)
    assert list(verdicts(text).values()) == ["ok", "FAILED", "skipped"]
    assert "FileNotFoundError" not in text


def test_a_sanitizer_that_cannot_use_the_gpu_is_skipped(tmp_path):
    steps = [
        script(name, f"exit('========= {message}')", kind=Kind.SANITIZER)
        for name, message in (("refuses", "Error: Device not supported"), ("finds", "Invalid read"))
    ]
    assert list(verdicts(finish(tmp_path, steps)[1]).values()) == ["skipped", "FAILED"]
