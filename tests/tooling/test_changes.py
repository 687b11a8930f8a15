"""Slow groups and clang-tidy run whenever a file that they depend on has changed."""

import re
from pathlib import Path

import pytest

from tools import changes, lint, native
from tools.paths import ROOT
from tools.targets import LINUX

from ..support.machine import require_program
from ..support.processes import run


@pytest.fixture
def git(tmp_path, monkeypatch):
    """Runs git in a repository of three files, which stands in for the checkout."""

    def command(*arguments):
        who = ("-c", "user.name=test", "-c", "user.email=")
        return run(require_program("git"), *who, *arguments, cwd=tmp_path).stdout.strip()

    monkeypatch.setattr(changes, "ROOT", tmp_path)
    monkeypatch.setattr(changes, "RECORD", tmp_path / "record")
    for name in ("kept", "edited", "moved"):
        (tmp_path / name).write_text(name)
    command("init", "-q")
    command("add", ".")
    command("commit", "-qm", "first")
    return command


def test_every_kind_of_change_is_seen(git, tmp_path):
    first = git("rev-parse", "HEAD")
    assert changes.changed_since(first) == set()
    git("mv", "moved", "a new näme")
    git("commit", "-qm", "second")
    (tmp_path / "edited").write_text("other")
    (tmp_path / "untracked").touch()
    assert changes.changed_since(first) == {"edited", "moved", "a new näme", "untracked"}


def test_only_a_pass_in_ci_on_a_committed_tree_is_recorded(git, tmp_path, monkeypatch):
    def edit_and_pass():
        return bool((tmp_path / "edited").write_text("other"))

    monkeypatch.setenv("CI", "")
    assert changes.run_and_record("outside-ci", lambda: True)
    monkeypatch.setenv("CI", "true")
    assert not changes.run_and_record("failed", lambda: False)
    assert all(changes.run_and_record(name, lambda: True) for name in ("one", "two"))
    assert all(changes.run_and_record(name, edit_and_pass) for name in ("during", "after"))
    assert changes.RECORD.read_text().split()[::2] == ["one", "two"]
    assert changes.changed_for("one") == {"edited", "record"}
    assert changes.changed_for("failed") is None


def test_with_an_unknown_commit_everything_runs(git):
    assert changes.changed_since("0" * 39 + "1") is None
    assert all(changes.depends_on(group, None) for group in changes.GROUPS)


@pytest.mark.parametrize(
    ("file", "groups"),
    [
        ("docs/gpus.md", ""),
        ("python/deepwheel/runtime/inference/stack.py", ""),
        ("python/deepwheel/runtime/compat/fixes/disk.py", "compat"),
        ("python/deepwheel/release/page.html", "packaging"),
        ("src/cuda/kernels/matmul.h", "kernels"),
        ("src/math/adam.h", "kernels arm"),
        ("src/io/worker.cpp", "kernels files"),
        ("tests/training/test_examples.py", "examples"),
        ("requirements-dev.txt", " ".join(changes.GROUPS)),
    ],
)
def test_a_file_triggers_its_groups(file, groups):
    assert (ROOT / file).exists()
    assert [each for each in changes.GROUPS if changes.depends_on(each, [file])] == groups.split()


def test_the_table_fits_the_tree_and_the_markers():
    for start in {each for paths in changes.GROUPS.values() for each in paths}:
        assert any(ROOT.glob(f"{start}*")), start
    # A test in a group that the table lacks would never run.
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/*.py"))
    used = set(re.findall(r"mark\.slow\b(\(.*?\))?", tests))
    assert used == {f'(group="{name}")' for name in changes.GROUPS}


@pytest.mark.parametrize(
    ("file", "source", "is_affected"),
    [
        ("src/io/worker.cpp", "src/io/worker.cpp", True),
        ("include/deepwheel.h", "src/io/worker.cpp", True),  # through two other headers
        ("src/math/adam.h", "src/io/worker.cpp", False),
        ("tests/.clang-tidy", "src/io/worker.cpp", True),
        ("tests/emulator/machine.h", "src/cuda/kernels/rowwise.cu", True),  # through -include
    ],
)
def test_clang_tidy_follows_includes(file, source, is_affected):
    units = (*native.library_units(LINUX), *native.emulator_units())
    [unit] = [each for each in units if each.source == Path(source)]
    assert lint.is_affected(unit, {file}) == is_affected
