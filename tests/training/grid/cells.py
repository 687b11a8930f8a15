"""The grid's settings, and the choice of cells that covers every pair of them."""

import dataclasses
import functools
import itertools
import random

# The first value of each setting is its default.
SETTINGS = {
    # ZeRO's stage, where the optimizer's state lives, and where the parameters live
    "place": ("0", "1", "1 cpu", "2", "2 cpu", "3", "3 cpu", "3 cpu cpu", "3 nvme", "3 nvme nvme"),
    "dtype": ("fp32", "fp16", "bf16", "bf16 summed in fp32"),
    "accumulation": (
        "none",
        "three",
        "by hand",
        "by hand after backward",
        "two backwards",
        "two losses",
    ),
    "clip": (0.0, 0.2),
    "optimizer": ("config AdamW", "config Adam", "AdamW", "ours", "SGD", "Adagrad", "callable"),
    "scheduler": ("none", "given", "kept", "callable", "config"),
    "groups": ("one", "two", "one empty", "one frozen"),
    "weights": (
        "plain",
        "frozen",
        "tied",
        "idle",
        "routed",
        "lora",
        "lora reentrant",
        "lora twice",
    ),
    "event": ("none", "zero loss", "overflow", "overflow in a bias", "scale grows", "fixed scale"),
    "resume": (
        "none",
        "whole",
        "rewind",
        "other clipping",
        "no optimizer",
        "module only",
        "load_state_dict",
        "through .data",
    ),
    "loss": ("inside", "penalty", "not scaled", "from the module"),
    "tuning": ("none", "small buckets", "overlap", "scattered", "all-reduce", "round robin"),
    "ranks": (1, 2),
    "built": ("whole", "under zero.Init"),  # which does nothing below stage 3
}


class _Cell:
    def __str__(self):
        values = dataclasses.asdict(self).items()
        return ", ".join(f"{k}={v!r}" for k, v in values if v != SETTINGS[k][0]) or "defaults"

    @property
    def stage(self):
        return int(self.place[0])

    @property
    def offloads(self):
        return self.place.split()[1:]


Cell = dataclasses.make_dataclass(
    "Cell",
    [(name, object, values[0]) for name, values in SETTINGS.items()],
    bases=(_Cell,),
    frozen=True,
)
Cell.__module__ = __name__  # for pickle


def can_meet(values):
    """Whether settings make sense together. Those that are not given may have any value."""
    if values.get("event") not in (None, "none", "zero loss"):  # Only float16 has a loss scale.
        return values.get("dtype", "fp16") == "fp16" and can_meet({**values, "event": None})
    if values.get("weights") == "routed":  # docs/training.md has this limit.
        has_one_bucket = values.get("tuning") not in ("small buckets", "overlap")
        return values.get("ranks", 2) == 2 and has_one_bucket and values.get("place", "0") < "3"
    return True


def pairs_in(values):
    return set(itertools.combinations(sorted(values.items()), 2))


def all_pairs():
    choices = sorted((name, value) for name, values in SETTINGS.items() for value in values)
    pairs = itertools.combinations(choices, 2)
    return {pair for pair in pairs if pair[0][0] != pair[1][0] and can_meet(dict(pair))}


@functools.cache
def covering(seed=0):
    """Returns cells in which each pair of values occurs at least once, chosen greedily."""
    source, missing, cells = random.Random(seed), all_pairs(), []
    while missing:
        values = dict(source.choice(sorted(missing)))
        for name in source.sample(sorted(SETTINGS.keys() - values), len(SETTINGS) - 2):
            options = [{**values, name: each} for each in SETTINGS[name]]
            source.shuffle(options)
            values = max(filter(can_meet, options), key=lambda each: len(pairs_in(each) & missing))
        missing -= pairs_in(values)
        cells.append(Cell(**values))
    return cells
