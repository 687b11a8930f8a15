"""Whatever the plain model can do with its cache gives the same result."""

import copy
import gc
import io
import random
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from _deepwheel.native import kv_cache, library

from ..support.places import CUDA
from . import models
from .models import assert_close, both, from_release, generate, pairs_in, step, tokens, with_pairs

pytestmark = pytest.mark.by_release
TOO_LONG = pytest.mark.needs_hardware("its length")


def mapped(cache, change):
    return with_pairs(cache, [(change(keys), change(values)) for keys, values in pairs_in(cache)])


def saved_and_loaded(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    assert b"deepwheel" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=TOO_LONG) for each in (1, 2, 3))])
def test_random_uses_of_caches_equal_one_pass(family, seed, place):
    """Every cache that was ever made stays in the pool, and may be used again."""
    (plain, ours), choose = both(family, positions=512), random.Random(seed)
    start = tokens(2, 3)
    pool = [(start, step(ours, start)[1])]
    for _ in range(60):
        history, cache = pool[-1] if choose.random() < 0.6 else choose.choice(pool)
        action = choose.choice(["extend"] * 5 + ["rows", "crop", "copy", "save", "layout"])
        if action == "extend":
            new = tokens(len(history), choose.choice([1, 1, 1, 2, 5, 30]))
            history = torch.cat([history, new], 1)
            with torch.inference_mode(choose.random() < 0.3), torch.no_grad():
                logits, cache = step(ours, new, mapped(cache, lambda each: each))
            assert_close(logits, plain(history).logits[:, -new.shape[1] :], 1e-3)
        elif action == "rows":
            rows = torch.randint(len(history), (choose.randint(1, 4),))
            history, cache = history[rows], mapped(cache, lambda each, rows=rows: each[rows])
        elif action == "crop":
            end = choose.randint(1, history.shape[1])
            history, cache = history[:, :end], mapped(cache, lambda each, end=end: each[:, :, :end])
        elif action == "layout":
            order = choose.choice([(1, 2), (2, 3)])
            cache = mapped(
                cache, lambda each, o=order: each.transpose(*o).contiguous().transpose(*o)
            )
        else:
            cache = (copy.deepcopy if action == "copy" else saved_and_loaded)(cache)
        pool.append((history, cache))
    for history, cache in pool:
        assert_close(pairs_in(cache), pairs_in(step(plain, history)[1]), 1e-3)


def test_a_saved_cache_holds_no_uninitialized_memory(family, place):
    ours, cache = both(family)[1], None
    torch.use_deterministic_algorithms(True, warn_only=True)  # New memory is then full of NaN.
    try:
        for new in tokens(2, 5).split([3, 1, 1], 1):
            _, cache = step(ours, new, cache)
    finally:
        torch.use_deterministic_algorithms(False)
    tensors = [each for pair in pairs_in(saved_and_loaded(cache)) for each in pair]
    stored = tensors[0].new_empty(0).set_(tensors[0].untyped_storage())  # The layers share it.
    assert stored.count_nonzero() == sum(each.count_nonzero() for each in tensors)


def test_a_cache_passes_between_the_plain_model_and_ours(family, place):
    (plain, ours), sequence, cache = both(family), tokens(2, 9), None
    for model, new in zip([plain, ours, ours, plain, ours], sequence.split([2, 3, 1, 1, 2], 1)):
        logits, cache = step(model, new, cache)
    assert_close(logits, plain(sequence).logits[:, -2:])


def test_a_change_in_place_is_followed(family, place):
    sequence, results = tokens(2, 6), []
    for model in both(family):
        cache = None
        for new in sequence[:, :5].split([3, 1, 1], 1):
            _, cache = step(model, new, cache)
        keys, values = pairs_in(cache)[1]
        keys[0].mul_(2)
        values.data = values.flip(0)
        results.append(step(model, sequence[:, 5:], cache)[0])
    assert_close(*results)


@from_release(4, 52)
def test_a_caches_own_methods(family, place):
    sequence, results = tokens(2, 8), []
    for model in both(family):
        cache = models.transformers.DynamicCache()
        for new in sequence.split([5, 1, 1, 1], 1):
            step(model, new, cache)
        cache.crop(-2)
        step(model, sequence[:, :1], cache)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0]))
        logits, _ = step(model, sequence[:, :2], cache)
        results.append((logits, cache.get_seq_length(), vars(cache).get("_seen_tokens", 0)))
    assert_close(*results)


@pytest.mark.by_system
def test_two_models_and_four_threads_are_independent(place):
    pairs, prompts = [both("gpt2"), both("llama")], [tokens(1 + n // 2, 3 + n) for n in range(4)]

    def run(side):
        with torch.device(prompts[0].device), ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda n: generate(pairs[n % 2][side], prompts[n], 40), range(4)))

    assert_close(run(1), run(0))


@pytest.mark.by_system
def test_a_state_dict_may_be_taken_while_other_threads_generate():
    plain, ours = both("gpt2", width=256)
    prompts = [tokens(1, 3), tokens(11, 100)]
    with ThreadPoolExecutor(2) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = [pool.submit(generate, ours, prompt, 20) for prompt in prompts]
        while not all(each.done() for each in results):
            ours.state_dict()
            time.sleep(0.002)
    for prompt, result in zip(prompts, results):
        assert torch.equal(result.result(), generate(plain, prompt, 20))


@TOO_LONG
def test_a_cache_takes_what_the_sequence_needs_and_seldom_moves(family, place):
    (_, ours), cache, places = both(family, positions=1024), None, []
    for length in range(1, 700):
        _, cache = step(ours, tokens(1, 1), cache)
        keys, _ = pairs_in(cache)[0]
        room = keys.untyped_storage().nbytes() / (2 * len(pairs_in(cache)) * keys[:, :, 0].nbytes)
        assert room <= max(length * 1.125, length + 32)
        places.append(keys.data_ptr())
    assert sum(a != b for a, b in zip(places, places[1:])) < 20


def test_a_large_cache_lies_in_several_blocks(family, place, monkeypatch):
    monkeypatch.setattr(kv_cache, "_BLOCK_BYTES", 16_000)
    (plain, ours), prompt = both(family, layers=3), tokens(1, 3)
    assert len({keys._base for keys, _ in pairs_in(step(ours, prompt)[1])}) > 1
    for beams in (1, 4):
        assert torch.equal(*(generate(each, prompt, 20, num_beams=beams) for each in (ours, plain)))


def test_a_cache_is_freed_as_soon_as_it_is_dropped(family, place):
    (_, ours), cache = both(family), None
    for _ in range(4):
        _, cache = step(ours, tokens(1, 1), cache)
    buffers = [weakref.ref(keys._base) for keys, _ in pairs_in(cache)]
    gc.disable()
    try:
        del cache
        assert [each() for each in buffers] == [None, None]
    finally:
        gc.enable()


@TOO_LONG
def test_memory_is_flat_over_200_generations(place):
    _, ours = both("gpt2", width=256)

    def used(generations):
        for _ in range(generations):
            generate(ours, tokens(4, 3), 4)
        gc.collect()
        on_gpu = torch.cuda.memory_allocated() if place == "cuda" else 0
        return psutil.Process().memory_info().rss + on_gpu, len(gc.get_objects())

    (memory, objects), (later_memory, later_objects) = used(20), used(200)
    assert later_memory - memory < 10e6  # Each generation's cache takes 0.6 MB.
    assert later_objects - objects < 100


def test_a_model_follows_its_weights_when_they_move(family, place):
    plain, ours = both(family)
    prompt, device = tokens(1, 3), ours.device
    generate(ours, prompt, 4)
    elsewhere = "cpu" if place == "cuda" else device
    for model in (plain, ours):
        model.to(elsewhere, torch.bfloat16).to(device, torch.float32)
    assert torch.equal(generate(ours, prompt, 4), generate(plain, prompt, 4))
    for model in (plain, ours):
        for weight in model.parameters():
            weight.data = weight.data.roll(1, 0)
    assert torch.equal(generate(ours, prompt, 4), generate(plain, prompt, 4))


@from_release(4, 52)
@pytest.mark.parametrize("place", [CUDA], indirect=True)
def test_steps_replay_a_graph_which_a_move_frees(family, place):
    gc.collect()
    in_use = torch.cuda.memory_allocated
    plain, prompt = models.plain_model(family, "eager"), tokens(2, 3)
    expected, before = generate(plain, prompt, 9), in_use()
    ours, replays = models.inject(plain).module, library.info().graph_replays
    assert torch.equal(generate(ours, prompt, 9), expected)
    assert library.info().graph_replays >= replays + 5
    assert in_use() > before
    ours.to("cpu")
    assert in_use() == before


def test_the_position_limit(place):
    plain, ours = both("gpt2", positions=16)
    prompt = tokens(1, 4)
    assert torch.equal(generate(ours, prompt, 12), generate(plain, prompt, 12))
    for too_long in (lambda: generate(ours, prompt, 14), lambda: ours(tokens(1, 17))):
        with pytest.raises(ValueError, match="17 tokens, but this model has only 16 positions"):
            too_long()


def test_wrong_shapes_are_named_and_leave_the_cache_as_it_was(family, place):
    (plain, ours), sequence = both(family, "eager"), tokens(2, 4)
    _, cache = step(ours, sequence[:, :3])
    for batch, length in ((3, 1), (18, 60)):  # The second is too long for one call.
        with pytest.raises(ValueError, match=rf"has shape \(2, ., 3, 12\).* batch of {batch}"):
            step(ours, tokens(batch, length), cache)
    with pytest.raises(ValueError, match=r"cache has shape \(2, ., 3, 6\)"):
        step(ours, tokens(2, 1), mapped(cache, lambda each: each[..., :6]))
    if family == "llama":  # GPT-2 adds its positions first.
        with pytest.raises(ValueError, match=r"\(1, 2, 47\), but must be \[batch, tokens, 48\]"):
            ours(inputs_embeds=torch.randn(1, 2, 47))
    if models.RELEASE >= (4, 52):  # which passes on a mask of four dimensions
        with pytest.raises(
            ValueError, match="covers 3 positions, but there are 3 in the cache and 1"
        ):
            step(ours, sequence[:, 3:], cache, attention_mask=torch.zeros(2, 1, 1, 3))
        with pytest.raises(ValueError, match=r"mask has shape \(3, 1, 1, 4\), which does not fit"):
            step(ours, sequence[:, 3:], cache, attention_mask=torch.zeros(3, 1, 1, 4))
    assert_close(step(ours, sequence[:, 3:], cache)[0], plain(sequence).logits[:, 3:])
