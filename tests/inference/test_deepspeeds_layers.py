"""Tensor parallelism and DeepSpeed's checkpoints get DeepSpeed's own layers, over our op."""

import os
from concurrent.futures import ThreadPoolExecutor

import deepspeed
import pytest
import torch

from ..support.processes import in_fresh_process
from . import models
from .models import assert_close, generate, inject, plain_model, step, tokens

pytestmark = pytest.mark.by_release
with_tuples = pytest.mark.skipif(models.RELEASE > (4, 36), reason="needs caches that are tuples")


@pytest.fixture
def pair(tmp_path):
    plain = plain_model("gpt2")
    with pytest.warns(UserWarning, match="With save_mp_checkpoint_path, DeepSpeed's own layers"):
        engine = inject(plain, save_mp_checkpoint_path=str(tmp_path))
    yield plain, engine.module
    engine.destroy()


@with_tuples
def test_they_follow_the_cache(pair):
    plain, ours = pair
    with models.native_calls() as calls:
        for batch, length, beams in ((1, 5, 3), (4, 1, 1), (1, 1, 1), (2, 60, 1)):
            prompt = tokens(batch, length)
            expected = generate(plain, prompt, num_beams=beams)
            assert torch.equal(generate(ours, prompt, num_beams=beams), expected)
    assert "dw_attend" in calls
    sequence, cache = tokens(2, 70), None
    for new in sequence.split([1, 5, 60, 4], 1):
        logits, cache = step(ours, new, cache)
    assert_close(logits, plain(sequence).logits[:, -4:])


@models.from_release(4, 52)
def test_they_refuse_a_cache_object(pair):
    with pytest.raises(TypeError, match="cannot use a transformers Cache"):
        generate(pair[1], tokens(1, 3))


def generate_on_two_ranks(rank, meeting):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    torch.distributed.init_process_group("gloo", meeting.as_uri(), world_size=2, rank=rank)
    torch.manual_seed(0)
    plain, prompt = plain_model("gpt2"), tokens(2, 5)
    with pytest.warns(UserWarning, match="With tensor parallelism"):
        ours = inject(plain, tensor_parallel={"tp_size": 2}).module
    assert ours.transformer.h[0].attention.attn_ow.shape == (24, 48)
    assert torch.equal(generate(ours, prompt, num_beams=2), generate(plain, prompt, num_beams=2))
    deepspeed.comm.barrier()


@with_tuples
def test_tensor_parallelism(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda rank: in_fresh_process(generate_on_two_ranks, rank, tmp_path / "m"), (0, 1)
            )
        )
