"""The library's view of Python's dicts and torch's tensors agrees with Python's own."""

import random

import pytest
import torch
from _deepwheel.native import objects


@pytest.mark.parametrize("seed", range(20))
def test_entries_hold_until_one_is_another_object(seed):
    choose, entries = random.Random(seed), objects.Entries()
    owner = {"a": 1.5, "b": None, "hooks": {}, "other": 1}
    for key in ("a", "b", "hooks", "absent"):
        entries.add(owner, key)
    before = dict(owner)
    for _ in range(6):
        key = choose.choice([*before, "absent"])
        if choose.random() < 0.5:
            owner.pop(key, None)
        else:
            owner[key] = choose.choice([before.get(key), float("1.5"), {}, None])
        gone = object()
        is_same = all(
            owner.get(k, gone) is before.get(k, gone) for k in ("a", "b", "hooks", "absent")
        )
        assert entries.hold() == is_same
        owner.clear()
        owner.update(before)
    owner["hooks"][0] = print
    assert not entries.hold()


@pytest.mark.parametrize("in_python", [False, True])
def test_each_other_view_has_another_location(in_python, monkeypatch):
    if in_python:
        monkeypatch.setattr(objects, "dlpack_api", lambda: None)
    square = torch.ones(4, 4, dtype=torch.float16)
    views = [square, square.t(), square[:3], square[1:], square[:, :3], square.view(-1)]
    views += [
        square.view(torch.bfloat16),
        square.view(torch.int16),
        square.clone(),
        square[..., None],
    ]
    found = [objects.locate([square, each]) for each in views]
    assert [found.count(each) for each in found] == [1] * len(views)
    assert objects.locate([square, square.detach()]) == found[0]
