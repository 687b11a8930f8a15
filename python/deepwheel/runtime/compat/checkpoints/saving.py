"""Makes the engine's save_checkpoint() and save_16bit_model() atomic and durable."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from ...native import interrupts
from ..patching import Function, overridden, wrap
from . import background, ranks, writers
from .background import BackgroundSave, snapshot
from .transaction import Transaction, explaining
from .workspace import replacing


def copy_into_checkpoint(engine: Any, source: Path, destination: Path) -> None:
    """Copies a file into the checkpoint that the engine is saving."""
    if transaction := getattr(engine, "_deepwheel_transaction", None):
        transaction.attempt(partial(transaction.add_copy, source, destination))
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)


def _take_background_save(engine: Any) -> BackgroundSave | None:
    return vars(engine).pop("_deepwheel_background", None)  # type: ignore[no-any-return]


def await_background_save(engine: Any) -> None:
    """Waits until this rank has no save under way. A failure is left for the next step to raise."""
    if save := vars(engine).get("_deepwheel_background"):
        save.join()


def await_every_rank(engine: Any) -> None:
    """Waits until no rank has a save under way, of this engine or of another."""
    background.join_all()
    if "_deepwheel_background" in vars(engine):
        ranks.gather(None)


def _may_change(engine: Any, client_state: Any) -> Iterator[torch.Tensor]:
    """Yields the saved tensors that can change before the next step."""
    given = (each for each in tree_flatten(client_state)[0] if isinstance(each, torch.Tensor))
    return itertools.chain(engine.module.buffers(), given)


def _write_files(
    original: Function, engine: Any, transaction: Transaction, given: dict[str, Any]
) -> list[Callable[[], None]]:
    """Runs DeepSpeed's save in the workspace. Returns the writes that are left to a thread."""
    writer = engine.checkpoint_engine
    later: list[Callable[[], None]] = []
    write_now, staged = writer.save, transaction.workspace.staged
    is_decoupled = writers.is_decoupled(engine)

    def write(state_dict: Any, path: str) -> None:
        write_now(state_dict, path)
        transaction.add(Path(path))

    def put_off(state_dict: Any, path: str) -> None:
        frozen = snapshot(state_dict, _may_change(engine, given.get("client_state")))
        later.append(partial(write, frozen, path))

    def save(state_dict: Any, path: str) -> None:
        transaction.attempt(partial(put_off if is_decoupled else write, state_dict, path))

    def attempted(function: Function) -> Function:
        return lambda *args, **kwargs: transaction.attempt(partial(function, *args, **kwargs))

    with (
        overridden(writer, save=save, makedirs=attempted(writer.makedirs)),
        overridden(
            engine,
            _deepwheel_transaction=transaction,
            _copy_recovery_script=attempted(engine._copy_recovery_script),
            _checkpoint_tag_validation=lambda tag: None,
        ),
    ):
        place = {"save_dir": str(staged.parent), "tag": staged.name, "save_latest": False}
        original(engine, **{**given, **place})
    return later


def _save(original: Function, engine: Any, given: dict[str, Any]) -> None:
    tag = f"global_step{engine.global_steps}" if given.get("tag") is None else str(given["tag"])
    engine._checkpoint_tag_validation(tag)
    save_latest, is_decoupled = given.get("save_latest", True), writers.is_decoupled(engine)
    transaction = Transaction(
        given["save_dir"], tag, save_latest=save_latest, is_decoupled=is_decoupled
    )
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(transaction.close)
        transaction.begin()
        later = _write_files(original, engine, transaction, given)
        if writers.is_mock(engine):
            return
        if is_decoupled:
            engine._deepwheel_background = BackgroundSave(transaction, later)
            afterwards.pop_all()
            return
        ranks.together(transaction.report)
        ranks.together(transaction.publish)
        transaction.close()
        ranks.together(transaction.name_as_latest)


def _finish_background_saves(kind: Any) -> None:
    @wrap(kind, "_take_model_step")
    def _step(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        await_background_save(engine)
        return original(engine, *args, **kwargs)

    def then_raise(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        """A failure is raised after the call, so that a caller who catches it can go on."""
        steps = engine.global_steps
        result = original(engine, *args, **kwargs)
        if engine.global_steps != steps and (save := _take_background_save(engine)):
            save.finish()
        return result

    wrap(kind, "step")(then_raise)

    @wrap(kind, "destroy")
    def _destroy(original: Function, engine: Any) -> None:
        await_background_save(engine)
        original(engine)
        if save := _take_background_save(engine):
            save.check()  # Not together: the garbage collector calls this at any time.

    @wrap(kind, "_commit_decoupled_checkpoint")
    def _commit(original: Function, engine: Any) -> None:
        if save := _take_background_save(engine):
            save.finish()
        elif engine.checkpoint_engine.is_decoupled():
            original(engine)


def save_atomically(module: Any) -> None:
    """Makes a save replace an earlier one only when all of it is on the disk."""
    kind = module.DeepSpeedEngine
    signature = inspect.signature(kind.save_checkpoint)

    @wrap(kind, "save_checkpoint")
    def _checkpoint(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not writers.writes_files(engine):
            return original(engine, *args, **kwargs)
        given = signature.bind(engine, *args, **kwargs).arguments
        del given["self"]
        if not given["save_dir"]:
            raise ValueError(f"save_dir is {given['save_dir']!r}. Give the folder to save in.")
        with interrupts.deferred():
            if earlier := _take_background_save(engine):
                earlier.join()  # Its failure is in the log, and must not stop this save.
            _save(original, engine, given)
        return True

    @wrap(kind, "save_16bit_model")
    def _weights(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not writers.writes_files(engine) or writers.is_mock(engine):
            return original(engine, *args, **kwargs)
        write = engine.checkpoint_engine.save

        def save(state_dict: Any, path: str) -> None:
            with explaining(Path(path)), replacing(Path(path)) as staged:
                write(state_dict, str(staged))

        with interrupts.deferred():
            await_background_save(engine)
            with overridden(engine.checkpoint_engine, save=save, makedirs=lambda *_, **__: None):
                return original(engine, *args, **kwargs)

    if hasattr(kind, "_commit_decoupled_checkpoint"):
        _finish_background_saves(kind)
