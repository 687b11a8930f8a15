"""Brings an accident upon each file operation of a save in turn, and then resumes."""

import contextlib
import errno
import itertools
import multiprocessing.connection
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch.distributed as dist

from ..training.runs import join
from . import runs
from .operations import KILLED, Fault, contents, die, names_in, watched, write_out
from .runs import NEW, OLD, on_first_rank

CAN_FORK = hasattr(os, "fork")
NOTES = Path("last/app/notes.txt"), Path("last/ema_model_states.pt")


@dataclass(frozen=True)
class Case:
    writer: str
    stage: int
    place: str  # a "new" tag, the "same" tag, or a "shared" one that also holds an app's files
    on_disk: bool = False
    ranks: int = 1

    def __str__(self):
        return (
            "-".join(map(str, (self.writer, self.stage, self.place, self.ranks)))
            + "-disk" * self.on_disk
        )

    @property
    def tag(self):
        return "next" if self.place == "new" else "last"

    def engine(self, folder, seed=0):
        swap = folder / "swap" if self.on_disk else None
        return runs.engine_for(self.writer, self.stage, swap=swap, seed=seed)


def _add_notes(saved):
    for note in NOTES:
        (saved / note).parent.mkdir(exist_ok=True)
        (saved / note).write_text("the app's")


def _prepare(folder, case):
    """Saves the old state in `before`. Returns an engine that has the new state, and another."""
    engine = runs.train(case.engine(folder), OLD)
    runs.save(engine, folder / "before")
    if case.place == "shared":
        on_first_rank(_add_notes, folder / "before")
    return runs.train(engine, NEW - OLD), case.engine(folder, seed=1)


def _restore(folder, found):
    runs.remove(folder)
    write_out(found, folder)


def _recovers(case, saver, loader, saved, steps=(OLD, NEW)):
    """Checks that an accident has left a whole checkpoint, and that the next save clears up."""
    step = runs.resume(loader, saved)
    assert step in steps
    if (saved / case.tag).exists() and "next" in case.tag and case.writer != "decoupled":
        assert runs.resume(loader, saved, case.tag) == NEW
    dist.barrier()
    runs.save(saver, saved, "later")
    assert runs.resume(loader, saved) == NEW
    assert not runs.hidden_in(saved)
    for note in NOTES if case.place == "shared" else ():
        assert (saved / note).read_text() == "the app's"
    return step


def _everyones(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def _fail():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def fail_each_operation(folder, case, lasts=False):
    """With `lasts`, every later operation of that save fails too, as when a drive is unplugged."""
    saver, loader = _prepare(folder, case)
    before, saved, outcomes = contents(folder / "before"), folder / "sävé d", set()
    for victim in range(case.ranks):
        for at in itertools.count():
            on_first_rank(_restore, saved, before)
            fault, error = Fault(at if dist.get_rank() == victim else 10**9, _fail, lasts), None
            with watched(fault):
                try:
                    runs.save(saver, saved, case.tag)
                except OSError as raised:
                    error = str(raised)
            assert len(set(_everyones(error is None))) == 1, "only some ranks raised"
            assert error is None or "sävé d" in error
            steps = (OLD, NEW) if error else (NEW,)
            outcomes.add((bool(error), _recovers(case, saver, loader, saved, steps)))
            if not any(_everyones(fault.has_struck)):
                break
    assert {(True, OLD), (False, NEW)} <= outcomes
    runs.train(saver, 2)


class _Camera:
    """Keeps what a kill and a power cut would leave at each operation."""

    def __init__(self, folder):
        self._folder, self._before = folder, set(contents(folder).values())
        self._synced, self.pictures = set(), {}

    def __call__(self, event, subject):
        found = contents(self._folder)
        self._keep(found)
        if dist.get_world_size() == 1:  # Only what was synced outlasts the power.
            safe = self._before | self._synced
            self._keep({n: data if data in safe else bytes(len(data)) for n, data in found.items()})
        if event == "fsync":
            for name, data in found.items():
                if os.path.samestat(os.fstat(subject), (self._folder / name).stat()):
                    self._synced.add(data)

    def _keep(self, found):
        self.pictures[frozenset(found.items())] = found


def copy_at_each_operation(folder, case):
    """Resumes from a copy of each state that the files pass through. It starts no process."""
    saver, loader = _prepare(folder, case)
    camera = _Camera(saved := folder / "before")
    with watched(camera if case.ranks == 1 else lambda *_: camera._keep(contents(saved))):
        runs.save(saver, saved, case.tag)
    camera("the end", None)
    *_, last = pictures = list(camera.pictures.values())
    steps = []
    for picture in itertools.chain(*_everyones(pictures)):
        on_first_rank(_restore, folder / "copy", picture)
        steps.append(_recovers(case, saver, loader, folder / "copy"))
    assert set(steps) == {OLD, NEW}
    if case.ranks == 1:  # When the call returns, the new checkpoint outlasts the power.
        _restore(folder / "copy", last)
        assert runs.resume(loader, folder / "copy") == NEW


def _as_child(function, folder, case, name, rank, *arguments):
    (folder / name).mkdir(exist_ok=True)
    join(folder / name, rank, case.ranks)
    function(folder, case, *arguments)


def _on_children(function, folder, case, name, *arguments):
    """Returns each rank's exit status."""
    context = multiprocessing.get_context("fork" if CAN_FORK else "spawn")
    children = [
        context.Process(target=_as_child, args=(function, folder, case, name, rank, *arguments))
        for rank in range(case.ranks)
    ]
    for child in children:
        child.start()
    ended = multiprocessing.connection.wait([child.sentinel for child in children])
    next(child for child in children if child.sentinel in ended).join()
    for child in children:
        # Under Wine, gloo does not notice a dead peer. A launcher would end the other ranks too.
        if any(each.exitcode == KILLED for each in children):
            child.join(3)
            child.kill()
        child.join()
    return [child.exitcode for child in children]


def _save_and_die(folder, case, saved, victim, at):
    engine = runs.train(case.engine(folder), NEW)
    fault = Fault(at if dist.get_rank() == victim else 10**9, die)
    with watched(fault), contextlib.suppress(RuntimeError):  # The other rank loses its peer.
        runs.save(engine, saved, case.tag)


def _resume_all(folder, case, copies):
    saver, loader = runs.train(case.engine(folder), NEW), case.engine(folder, seed=1)
    assert {_recovers(case, saver, loader, saved) for saved in copies} == {OLD, NEW}


def kill_at_each_operation(folder, case):
    """Starts the ranks anew for each operation, and kills one of them there.

    Without fork a start takes seconds, so only some operations get a kill. EVERY_KILL=1 does all.
    """
    import deepspeed  # noqa: F401, once for all the children

    copies, stride = [], 1 if CAN_FORK or os.environ.get("EVERY_KILL") else 17
    assert not any(_on_children(_prepare, folder, case, "prepare"))
    for victim in range(case.ranks):
        for at in itertools.count(stride // 2, stride):
            copies.append(saved := folder / f"killed-{victim}-{at}")
            write_out(contents(folder / "before"), saved)
            name = f"group-{victim}-{at}"
            status = _on_children(_save_and_die, folder, case, name, saved, victim, at)[victim]
            assert status in (0, KILLED)
            if not status:
                break
    assert not any(_on_children(_resume_all, folder, case, "resume", copies))


def fill_the_disk(folder, case):
    """A limit on the size of files stands in for a full disk. It strikes inside a file."""
    import resource

    saver, loader = _prepare(folder, case)
    saved = folder / "before"
    largest = max(each.stat().st_size for each in (saved / "last").rglob("*") if each.is_file())
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    descriptors = len(names_in("/proc/self/fd"))
    for limit in (0, 100, largest // 2, largest - 70):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
        try:
            with pytest.raises(OSError, match=r"save .*last: File too large.* Free some space"):
                runs.save(saver, saved)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert runs.resume(loader, saved) == OLD
    assert len(names_in("/proc/self/fd")) <= descriptors
    runs.save(saver, saved)
    assert runs.resume(loader, saved) == NEW
    runs.train(saver, 2)
