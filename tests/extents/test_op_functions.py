"""Every op function gives a view's result as a dense tensor's, and refuses a short storage."""

import ast
import enum
import inspect
import itertools
import random
import re
from functools import partial

import pytest
import torch
from _deepwheel import ops

from ..support.places import CUDA
from .calls import CALLS, Draw
from .views import View, flattened, is_refused, shrunk

SEEDS = {"cpu": range(4), "cuda": range(1)}
ON_CPU_ONLY = re.compile(r"(reflow_)?cpu_.*|.*crc32")
NEEDS_CONTIGUOUS = re.compile(r".*crc32|allocate_view_.*|.*_accumulate")


def functions_of(op):
    """Returns what the op's module defines or assigns, with the methods of its classes."""
    module = ops.load(op)
    statements = ast.parse(inspect.getsource(module)).body
    imported = {
        alias.name
        for each in statements
        if isinstance(each, ast.ImportFrom)
        for alias in each.names
    }
    found = {}
    for name, value in vars(module).items():
        is_private = name.startswith("_") and getattr(value, "__name__", name) == name
        if name in imported or is_private or not callable(value):
            continue
        if not isinstance(value, type):
            found[name] = value
        elif not issubclass(value, enum.Enum):
            methods = {key: each for key, each in vars(value).items() if key[0] != "_"}
            found.update({f"{name}.{key}": each for key, each in methods.items()})
    return found


def without_suffix(name):
    return re.sub("_(fp32|fp16|bf16)$", "", name)


def cases_of(op, device):
    """Yields each distinct function once, with its call."""
    distinct = {(without_suffix(name), each) for name, each in functions_of(op).items()}
    for name, function in sorted(distinct, key=lambda pair: pair[0]):
        if device == "cpu" or not (ON_CPU_ONLY.match(op) or ON_CPU_ONLY.match(name)):
            for seed in SEEDS[device]:
                yield name, seed, partial(CALLS[op][name], function)


def test_every_op_function_has_a_call():
    wanted = {op: {*map(without_suffix, functions_of(op))} for op in ops.SUPPLIED}
    assert {op: set(calls) for op, calls in CALLS.items()} == wanted


def outcome(call, make_draw, change):
    """Returns the call's results, and its arguments afterwards."""
    given = []
    torch.manual_seed(0)
    result = call(make_draw(lambda values: given.append(change(values)) or given[-1]))
    return flattened([result, given])


def check_views(name, call, make_draw, choose):
    views = []

    def as_view(values):
        views.append(View(values, choose))
        return views[-1].tensor

    expected = outcome(call, make_draw, lambda values: values)
    try:
        found = outcome(call, make_draw, as_view)
    except ValueError:
        assert NEEDS_CONTIGUOUS.match(name)
        assert not all(each.tensor.is_contiguous() for each in views)
        return
    for ours, theirs in zip(found, expected):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
        else:
            assert ours == theirs
    assert len(found) == len(expected)
    assert all(each.has_its_surroundings() for each in views)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("op", CALLS)
def test_views_give_the_results_of_dense_tensors(op, device, tmp_path):
    for name, seed, call in cases_of(op, device):
        print(name, seed)  # The last line names the case that failed.
        make_draw = partial(Draw, seed, tmp_path, device)
        check_views(name, call, make_draw, random.Random(f"{name} {seed}"))


class Shrinker:
    """Takes memory from one of a call's tensors. A single byte is enough."""

    def __init__(self, position, choose):
        self._position, self._choose, self._count = position, choose, itertools.count()
        self.has_shrunk = False

    def __call__(self, values):
        if next(self._count) != self._position:
            return values
        self.has_shrunk, choose = True, self._choose
        tensor = View(values, choose).tensor if choose.random() < 0.5 else values
        return shrunk(tensor, choose.choice([1, 1, 5, 1 << 30]))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("op", CALLS)
def test_each_tensor_is_refused_if_its_storage_is_short(op, device, tmp_path):
    accepted = []
    for name, seed, call in cases_of(op, device):
        choose = random.Random(f"{name} {seed}")
        for position in itertools.count():
            shrinker = Shrinker(position, choose)
            was_refused = is_refused(partial(call, Draw(seed, tmp_path, device, shrinker)))
            if not shrinker.has_shrunk:
                break
            if not was_refused:
                accepted.append((name, position, seed))
    assert not accepted
