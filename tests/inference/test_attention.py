"""Decoding after a long prompt, whose positions a GPU splits among blocks."""

import pytest
import torch

from . import models
from .models import inject, pairs_in, plain_model, relative_error, step, tokens, with_pairs


@pytest.mark.parametrize(
    ("size", "dtype", "bound"),
    [
        (64, torch.float32, 1e-5),
        (80, torch.float16, 1e-2),
        (128, torch.bfloat16, 6e-2),
        (256, torch.float32, 1e-5),
        (20, torch.float32, 1e-5),
    ],
    ids=str,
)
@pytest.mark.parametrize("batch", [1, 2])
def test_steps_on_a_long_cache(size, dtype, bound, batch, place):
    length = 900
    settings = {"width": 4 * size, "positions": 1000, "initializer_range": 0.04}
    plain = plain_model("llama", layers=1, **settings).to(dtype).float()
    plain.model.layers[0].self_attn.v_proj.weight.mul_(16)  # so that attention decides the result
    ours = inject(plain, dtype).module
    mask = torch.ones(batch, length + 6, dtype=torch.long)
    mask[1:, :600] = 0  # Whole parts are masked.
    theirs = step(plain, tokens(batch, length), attention_mask=mask[:, :length])[1]
    own = with_pairs(theirs, [(k.to(dtype), v.to(dtype)) for k, v in pairs_in(theirs)])
    with models.native_calls() as calls:
        for count in (1, 1, 1, 3):
            new, length = tokens(batch, count), length + count
            expected, theirs = step(plain, new, theirs, attention_mask=mask[:, :length])
            found, own = step(ours, new, own, attention_mask=mask[:, :length])
            assert relative_error(found, expected) < bound
    assert calls.count("dw_program_run") == 4
