"""Times an engine's checkpoint of 1 GB against torch.save and torch.load. Linux only.

Every save replaces an earlier one, and ends with fsync. BENCH_FOLDER picks the disk.
"""

from __future__ import annotations

import logging
import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import deepspeed
import torch

from .files import sync_and_evict
from .race import race, speedup
from .verdicts import report

Contenders = dict[str, Callable[[], object]]

WIDTH, LAYERS = 2048, 15  # With the master weights and both moments, 16 bytes a weight.
ROUNDS = 9
SAVE_TARGET, LOAD_TARGET = 1.15, 1.25  # our time over torch's
MEMORY_TARGET = 0.1  # our peak above torch's, as a share of the checkpoint


def trained_engine() -> Any:
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    config = {
        "train_batch_size": 1,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 2 * WIDTH**2},
    }
    engine = deepspeed.initialize(model=model, config=config)[0]
    engine.backward(engine(torch.ones(1, WIDTH)).sum())
    engine.step()
    return engine


def peak_of(work: Callable[[], object]) -> int:
    """Returns how far the process's memory rises during the call, in bytes."""

    def read(name: str) -> int:
        return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    work()
    return read("VmHWM") - before


def compare(
    name: str,
    contenders: Contenders,
    size: int,
    target: float,
    prepare: Callable[[], object] = lambda: None,
) -> bool:
    times = race(contenders, ROUNDS, prepare=prepare)
    ratio = 1 / speedup(times, "ours", "torch")
    peaks = {each: peak_of(work) for each, work in contenders.items()}
    is_met = ratio <= target and peaks["ours"] - peaks["torch"] <= MEMORY_TARGET * size
    print(f"{name}, {size / 1e9:.2f} GB")
    for each, seconds in times.items():
        print(f"  {each:8}{median(seconds):6.2f} s  {peaks[each] / 1e6:6.0f} MB at the peak")
    return report(is_met, f"  ours takes {ratio:.2f}x as long (target {target})")


def checkpoint() -> bool:
    engine = trained_engine()
    weights = [each.detach().clone() for each in engine.module.parameters()]
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_FOLDER", ".")) as folder:
        plain = Path(folder, "plain.pt")

        def torch_save() -> None:
            with plain.open("wb") as file:
                torch.save([engine.module.state_dict(), engine.optimizer.state_dict()], file)
                file.flush()
                os.fsync(file.fileno())

        def evict() -> None:
            for path in Path(folder).rglob("*.pt"):
                sync_and_evict(path)

        saves: Contenders = {
            "ours": partial(engine.save_checkpoint, folder, "tag"),
            "torch": torch_save,
        }
        for save in saves.values():
            save()
        size = plain.stat().st_size
        verdicts = [compare("checkpoint-save", saves, size, SAVE_TARGET)]

        for each in engine.module.parameters():
            each.data.zero_()
        loads: Contenders = {
            "ours": partial(engine.load_checkpoint, folder, "tag"),
            "torch": partial(torch.load, plain, weights_only=False),
        }
        verdicts.append(compare("checkpoint-load, cached", loads, size, LOAD_TARGET))
        verdicts.append(compare("checkpoint-load, from disk", loads, size, LOAD_TARGET, evict))
    if not all(map(torch.equal, weights, engine.module.parameters())):
        raise SystemExit("The weights came back changed, so the times would mean nothing.")
    return all(verdicts)


BENCHMARKS: dict[str, Callable[[], bool]] = {"checkpoint": checkpoint}
