"""The shortcut of a stack and our loop in generate() give the plain model's results."""

import copy
import functools
import gc
import signal
import sys
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from _deepwheel.inference.decoder import Decoder
from _deepwheel.inference.shortcut import Shortcut
from _deepwheel.inference.stretch import Stretch
from _deepwheel.native import kv_cache

from ..interrupts.signals import handled
from . import families, models
from .models import assert_close, both, cache_in, generate, inject, pairs_in, step, tokens

pytestmark = [
    pytest.mark.by_release,
    models.from_release(4, 52),
    pytest.mark.filterwarnings("ignore:.*runs transformers' own layers"),
]
CACHE = "cache" if models.RELEASE >= (5, 27) else "past_key_values"
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}

# transformers' loop runs the prompt, a step that proves the shortcut, and one that takes it.
BEFORE_OUR_LOOP = 3


def counted(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


@contextmanager
def expecting(in_our_loop=None, by_shortcut=None):
    """Checks how many steps our loop takes in the block, and how many calls take the shortcut."""
    with counted(Decoder, "logits") as loop, counted(Shortcut, "run") as shortcut:
        yield
    assert in_our_loop in (None, loop.call_count)
    assert by_shortcut in (None, shortcut.call_count)


def padded(batch=3, length=6):
    prompt = tokens(batch, length)
    prompt[1, :2] = prompt[-1, :5] = 0
    return prompt


def assert_same_output(actual, expected):
    assert (type(actual), [*actual]) == (type(expected), [*expected])
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close((actual.scores, actual.logits), (expected.scores, expected.logits), 1e-3)
    assert_close(pairs_in(cache_in(actual)), pairs_in(cache_in(expected)), 1e-3)
    assert cache_in(actual).get_seq_length() == cache_in(expected).get_seq_length()


def assert_generates_alike(plain, ours, prompt, count, in_our_loop, **options):
    expected = generate(plain, prompt, count, **EVERYTHING, **options)
    after = torch.rand(4)
    if in_our_loop is True:
        in_our_loop = len(expected.scores) - BEFORE_OUR_LOOP
        assert in_our_loop > 0
    with expecting(in_our_loop):
        assert_same_output(generate(ours, prompt, count, **EVERYTHING, **options), expected)
    assert torch.equal(torch.rand(4), after)
    return expected


# The first release on which each variant's generate() takes our loop. Older caches lack windows.
LOOPS = {"gpt2": (4, 52), "llama": (4, 52), "qwen3": (4, 52), "mistral": (4, 56), "qwen2": (4, 56)}
LOOPS.update(dict.fromkeys(("gpt-neox", "gpt-neox-serial"), (4, 52)), gemma=(5, 27))


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        (name, attention)
        for name in families.VARIANTS
        for attention in families.attentions_of(name)
        if name not in ("bert", "whisper") and families.is_native(name)
    ],
)
def test_every_family(name, attention, place):
    plain = families.model_of(name, attention)
    has_loop = LOOPS.get(name, (9,)) <= models.RELEASE
    for prompt in (padded(), tokens(1, 2)):
        assert_generates_alike(plain, inject(plain), prompt, 9, has_loop or None)


@pytest.mark.parametrize("name", ["phi3", pytest.param("gemma2", marks=models.from_release(5, 27))])
def test_families_that_take_only_the_shortcut(name):
    plain = families.model_of(name)
    with expecting(in_our_loop=0, by_shortcut=3):
        generate(inject(plain), tokens(1, 1), 5)


@pytest.mark.parametrize("how", ["float16", "bfloat16", "int8", "autocast", "inference_mode"])
def test_other_types_and_modes_give_the_logits_of_transformers_loop(family, how, place):
    dtype = getattr(torch, how) if how[-1].isdigit() else torch.float32
    # A prompt too long for a GPU's native call would leave a cache of mixed types under autocast.
    ours, prompt = inject(models.plain_model(family), dtype), padded(batch=2)
    casting = torch.autocast(prompt.device.type, torch.bfloat16, enabled=how == "autocast")
    with casting, torch.inference_mode(how == "inference_mode"):
        with mock.patch.object(Shortcut, "step_of", return_value=None), expecting(0, 0):
            expected = generate(ours, prompt, **EVERYTHING)
        with expecting(8 - BEFORE_OUR_LOOP):
            assert_same_output(generate(ours, prompt, **EVERYTHING), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {
            "do_sample": True,
            "top_k": 9,
            "top_p": 0.9,
            "temperature": 0.7,
            "num_return_sequences": 2,
        },
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2, "suppress_tokens": [4, 5]},
        {"eos_token_id": [*range(1, 50)], "min_new_tokens": 6},
        {"max_time": 600.0},
    ],
    ids=str,
)
def test_options(family, options, place):
    assert_generates_alike(*both(family), padded(), 12, True, **options)


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("ends", [(0, 4, 7), (2, 2, 5), (1, 1, 1), (2, 2, 2), (5, 11, 99)], ids=str)
def test_sequences_that_end_at_different_times(family, ends, do_sample, place):
    (plain, ours), prompt = both(family, vocab_size=4000), padded()
    options = {"do_sample": do_sample, "no_repeat_ngram_size": 1, "pad_token_id": 3}
    new = generate(plain, prompt, 12, **options)[:, 6:]
    options["eos_token_id"] = [int(row[end]) for row, end in zip(new, ends) if end < 12]
    length = min(max(ends) + 1, 12)
    in_our_loop = max(length - BEFORE_OUR_LOOP, 0)
    result = assert_generates_alike(plain, ours, prompt, 12, in_our_loop, **options)
    assert result.sequences.shape[1] == 6 + length


@pytest.mark.needs_hardware("its length")
@pytest.mark.parametrize("ends", [None, 96])
def test_a_run_past_the_caches_capacity(family, ends, place):
    options = {"eos_token_id": ends, "suppress_tokens": [96]}
    assert_generates_alike(*both(family, positions=256), padded(), 110, True, **options)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 2.0},
        {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [5.0] * 6},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rope_that_depends_on_the_length(scaling, place):
    if scaling["rope_type"] != "dynamic":
        scaling = {**scaling, "original_max_position_embeddings": 9, "factor": 2.0}
    plain, ours = both("llama", positions=9, rope_scaling=dict(scaling))
    assert_generates_alike(plain, ours, tokens(2, 3), 12, True)


def test_positions_that_are_not_the_lengths(family, place):
    prompt = tokens(2, 5)
    prompt[0, 3:] = prompt[1, 1] = 0
    assert_generates_alike(*both(family, "eager"), prompt, 8, True)


def test_a_prompt_of_embeddings(family, place):
    (plain, ours), options = both(family), {"max_new_tokens": 8, "do_sample": False}
    options.update(inputs_embeds=torch.randn(2, 5, 48), attention_mask=torch.ones(2, 5).long())
    with expecting(8 - BEFORE_OUR_LOOP):
        assert torch.equal(ours.generate(**options), plain.generate(**options))


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
def test_a_conversation_in_the_callers_cache(name, place):
    plain, prompt, reply = families.model_of(name, "sdpa"), padded(), tokens(3, 2)
    results = []
    for model in (plain, inject(plain)):
        options = {
            CACHE: transformers.DynamicCache(),
            "repetition_penalty": 2.0,
            "suppress_tokens": [0],
        }
        # That cache keeps more than Mistral's sliding window, which only a mask can hide.
        with expecting(0 if model is plain or name == "mistral" else 5 + 6):
            first = generate(model, prompt, 8, **options)
            second = generate(model, torch.cat([first, reply], 1), 8, **options, **EVERYTHING)
        assert cache_in(second) is options[CACHE]
        results.append(second)
    assert_same_output(*results)


def tokenizer():
    import tokenizers

    words = {f"w{index}": index for index in range(models.VOCABULARY)}
    words["abcdef"] = len(words)  # StopStringCriteria needs it.
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize("count", [2, 9])
@pytest.mark.parametrize("kind", ["TextStreamer", "TextIteratorStreamer"])
def test_a_stock_streamer(family, kind, count, place, capsys):
    (plain, ours), prompt, texts = both(family), tokens(1, 4), []
    for model in (plain, ours):
        capsys.readouterr()
        streamer, prints = getattr(transformers, kind)(tokenizer()), kind == "TextStreamer"
        with expecting(max(count - BEFORE_OUR_LOOP, 0) * (model is ours and prints)):
            generate(model, prompt, count, streamer=streamer)
        texts.append([capsys.readouterr().out] if prints else [*streamer.text_queue.queue])
    assert texts[0] == texts[1]
    assert len("".join(filter(None, texts[0])).split()) == 4 + count


def test_stop_strings(place):
    (plain, ours), prompt = both("llama"), tokens(2, 4)
    options = {"no_repeat_ngram_size": 1, "eos_token_id": 96, "suppress_tokens": [96]}
    new = generate(plain, prompt, 12, **options)[:, 4:]
    options.update(stop_strings=[f"w{new[0, 4]}", f"w{new[1, 7]}"], tokenizer=tokenizer())
    result = assert_generates_alike(plain, ours, prompt, 12, True, **options)
    assert result.sequences.shape[1] < 4 + 12


def doubling(model):
    """Returns a function that changes the model when it is called for the sixth time."""
    calls = []

    def change(*arguments):
        calls.append(None)
        if len(calls) == 6:
            for name, weight in model.named_parameters():
                if ".mlp." in name or "wpe" in name:
                    weight.data = weight.data * 2

    return change


def in_a_streamer(model, change):
    methods = {"put": change, "end": lambda self: None}
    return {"streamer": type("TextStreamer", (transformers.TextStreamer,), methods)(tokenizer())}


def in_a_tokenizer(model, change):
    words = tokenizer()
    words.decode = lambda *arguments: change() or ""
    return {"streamer": transformers.TextStreamer(words)}


def in_a_processor(model, change):
    listed = transformers.LogitsProcessorList([lambda ids, scores: change() or scores])
    return {"logits_processor": listed}


def in_a_criterion(model, change):
    listed = transformers.StoppingCriteriaList([lambda ids, scores: change() or ids[:, 0] < 0])
    return {"stopping_criteria": listed}


def in_a_stock_processor(model, change):
    return {"prefix_allowed_tokens_fn": lambda *_: change() or [*range(models.VOCABULARY)]}


def in_a_hook(find):
    def register(model, change):
        find(model).register_forward_pre_hook(change)
        return {}

    return register


def in_a_method(name, find=lambda model: model):
    def replace(model, change):
        method = getattr(find(model), name)
        wrapper = functools.wraps(method)(lambda *a, **k: change() or method(*a, **k))
        setattr(find(model), name, wrapper)
        return {}

    return replace


USER_CODE = {
    "a streamer": in_a_streamer,
    "a streamer's tokenizer": in_a_tokenizer,
    "a processor": in_a_processor,
    "a criterion": in_a_criterion,
    "a stock processor's function": in_a_stock_processor,
    "the model's hook": in_a_hook(lambda model: model),
    "the stack's hook": in_a_hook(lambda model: model.base_model),
    "the head's hook": in_a_hook(lambda model: model.lm_head),
    "the norm's hook": in_a_hook(lambda model: final_norm(model.base_model)),
    "the model's forward": in_a_method("forward"),
    "the head's forward": in_a_method("forward", lambda model: model.lm_head),
    "its inputs": in_a_method("prepare_inputs_for_generation"),
    "its arguments": in_a_method("_update_model_kwargs_for_generation"),
}


@pytest.mark.parametrize("where", USER_CODE)
def test_user_code_may_change_the_model_between_tokens(family, where):
    (plain, ours), prompt, results = both(family), tokens(1, 4), []
    unchanged = generate(ours, prompt, 10, **EVERYTHING)
    for model in (plain, ours):
        with expecting(in_our_loop=0):
            options = USER_CODE[where](model, doubling(model))
            results.append(generate(model, prompt, 10, **EVERYTHING, **options))
    assert_same_output(*results)
    assert not torch.allclose(results[0].logits[-1], unchanged.logits[-1], atol=1e-2)


@pytest.mark.parametrize(
    "target", ["forward", "prepare_inputs_for_generation", "_sample", "a processor", "a criterion"]
)
def test_code_that_is_replaced_on_a_class_keeps_running(target):
    plain, ours = both("llama")
    owner, name = {
        "forward": (type(plain), "forward"),
        "a processor": (transformers.TemperatureLogitsWarper, "__call__"),
        "a criterion": (transformers.MaxLengthCriteria, "__call__"),
    }.get(target, (transformers.GenerationMixin, target))
    original, prompt = getattr(owner, name), tokens(1, 3)
    replaced = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
    with mock.patch.object(owner, name, replaced):
        assert_generates_alike(plain, ours, prompt, 8, 0, do_sample=True, temperature=0.5)
    assert_generates_alike(plain, ours, prompt, 8, 6, do_sample=True, temperature=0.5)


def test_requests_that_our_loop_leaves_to_transformers():
    (plain, ours), prompt = both("gpt2", "eager"), tokens(1, 3)
    assert_generates_alike(plain, ours, prompt, 8, 0, token_type_ids=torch.ones_like(prompt))
    for name in ("hidden_states", "attentions"):
        options = {**EVERYTHING, f"output_{name}": True}
        with expecting(in_our_loop=0):
            assert_close(*(generate(each, prompt, **options)[name] for each in (ours, plain)))


def test_a_capped_head_is_left_to_transformers():
    if "eager" not in families.attentions_of("gemma2"):
        pytest.skip("this transformers lacks it")
    plain = families.model_of("gemma2")
    plain.config.final_logit_softcapping = 1.0
    assert_generates_alike(plain, inject(plain), tokens(1, 2), 8, 0)


@pytest.mark.parametrize("when", ["run", "write"])
def test_ctrl_c_leaves_the_callers_cache_whole(family, when, place):
    (plain, ours), prompt, cache = both(family), tokens(2, 3), transformers.DynamicCache()
    expected, original = generate(plain, prompt, 12), getattr(Stretch, when)

    def interrupted(stretch, given):
        if stretch.steps_run >= 4:
            signal.raise_signal(signal.SIGINT)
        return original(stretch, given)

    with handled(), mock.patch.object(Stretch, when, interrupted), pytest.raises(KeyboardInterrupt):
        generate(ours, prompt, 12, **{CACHE: cache})
    length = cache.get_seq_length()
    assert length == 2 + (BEFORE_OUR_LOOP + 4 if when == "run" else 12)
    assert_close(pairs_in(cache), pairs_in(step(plain, expected[:, :length])[1]))


def test_the_position_limit_is_met_only_by_a_step_that_needs_it(place):
    (plain, ours), prompt, cache = (
        both("gpt2", positions=16),
        tokens(1, 4),
        transformers.DynamicCache(),
    )
    options = {"no_repeat_ngram_size": 1}
    last = int(generate(plain, prompt, 13, **options)[0, -1])
    assert_generates_alike(plain, ours, prompt, 50, True, eos_token_id=last, **options)
    with pytest.raises(ValueError, match="17 tokens, but this model has only 16 positions"):
        generate(ours, prompt, 50, **{CACHE: cache})
    assert cache.get_seq_length() == 16


@pytest.mark.parametrize("ends", [False, True])
def test_the_report_counts_each_native_call(family, ends, place):
    plain, prompt = models.plain_model(family), tokens(1, 3)
    engine, options = inject(plain), {"no_repeat_ngram_size": 1}
    if ends:
        options["eos_token_id"] = int(generate(plain, prompt, 7, **options)[0, -1])
    with models.native_calls() as calls:
        length = generate(engine, prompt, 9, **options).shape[1] - 3
    [stack] = engine.injection_report().stacks
    assert (stack.native_calls, stack.plain_calls) == (calls.count("dw_program_run"), {})
    # A GPU has begun the next step by the time that the end of the text is seen.
    assert stack.native_calls == length + (ends and place == "cuda")


def test_a_model_that_has_generated_is_freed_as_soon_as_it_is_dropped(family):
    ours = both(family)[1]
    generate(ours, tokens(1, 3))
    gc.collect()
    weights = [weakref.ref(each) for each in ours.parameters()]
    gc.disable()
    try:
        del ours
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"num_beams": 4, "do_sample": True}], ids=str
)
def test_beams_are_reordered_in_place(family, options, place, monkeypatch):
    (plain, ours), prompt = both(family, layers=3), padded()[:2, :4]
    monkeypatch.setattr(kv_cache, "_BLOCK_BYTES", 40_000)
    expected = generate(plain, prompt, 36, **options, **EVERYTHING)
    with expecting(0, 34), counted(kv_cache.KVBuffer, "reorder") as reorder:
        actual = generate(ours, prompt, 36, **options, **EVERYTHING)
    assert_same_output(actual, expected)
    assert vars(cache_in(actual)).keys() == vars(cache_in(expected)).keys()
    assert reorder.call_args.args[1] >= 4  # The beams' prompt is left where it is.


@pytest.mark.parametrize("is_watched", [False, True])
def test_beams_leave_alone_the_tensors_that_a_caller_holds(family, is_watched):
    (plain, ours), prompt, results, held = both(family), tokens(1, 5), [], []

    def keep(cache):
        held.extend((keys, keys.clone()) for keys, _ in pairs_in(cache))

    beginnings = tokens(3, 4)  # They differ, so that a reordering would show.
    for model in (plain, ours):
        keep(cache := step(model, beginnings, transformers.DynamicCache())[1])
        options = {CACHE: cache, "num_beams": 3, **EVERYTHING}
        if is_watched:
            options.update(in_a_processor(model, functools.partial(keep, cache)))
        results.append(generate(model, prompt, **options))
    assert_same_output(*results)
    assert all(torch.equal(*pair) for pair in held)


def by_steps(model, sequence, change=lambda stack: None, **options):
    """Calls the stack for each token, as a speech app does. Returns the last result."""
    stack, cache = model.base_model, transformers.DynamicCache()
    for end in range(2, sequence.shape[1] + 1):
        if end == sequence.shape[1]:
            change(stack)
        new = stack.get_input_embeddings()(sequence[:, end - 1 - (end == 2) : end])
        mask = (sequence[:, :end] != 0).long()
        result = stack(inputs_embeds=new, attention_mask=mask, **{CACHE: cache}, **options)
    return result


@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_speech_apps_calls_take_the_shortcut(attention, has_states, place):
    sequence, results = tokens(2, 7), []
    sequence[1, :3] = 0
    for model, count in zip(both("gpt2", attention), (0, 4)):
        del model.transformer.wpe
        model.transformer.wpe = lambda positions: torch.zeros((*positions.shape, 48))
        with expecting(by_shortcut=count):
            results.append(by_steps(model, sequence, output_hidden_states=has_states))
    expected, actual = results
    assert (type(actual), [*actual]) == (type(expected), [*expected])
    assert_close(actual.last_hidden_state, expected.last_hidden_state)
    assert_close(actual.hidden_states, expected.hidden_states)


def final_norm(stack):
    return stack.ln_f if hasattr(stack, "ln_f") else stack.norm


def other_positions(stack):
    (stack.wpe.weight if hasattr(stack, "wpe") else stack.rotary_emb.inv_freq).data.mul_(2)


def other_masks(stack, monkeypatch):
    home = sys.modules[type(stack).__module__]
    owner = home if hasattr(home, "create_causal_mask") else type(stack)
    name = "create_causal_mask" if owner is home else "_update_causal_mask"
    hiding = torch.tensor([-1e9] * 3 + [0.0] * 4).expand(2, 1, 1, 7)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: hiding)


# Each with whether the next call may still take the shortcut
STACK_CHANGES = {
    "positions": (other_positions, True),
    "the norm's weight": (lambda stack: final_norm(stack).weight.data.mul_(2), True),
    "the norm's hook": (
        lambda stack: final_norm(stack).register_forward_hook(lambda _, x, y: 2 * y),
        False,
    ),
    "masks": (other_masks, False),
    "the config": (lambda stack: setattr(stack.config, "output_hidden_states", True), False),
}


@pytest.mark.parametrize("name", STACK_CHANGES)
def test_a_change_around_the_layers_counts_from_the_next_token(family, name):
    (change, stays), sequence, results = STACK_CHANGES[name], tokens(2, 7), []
    for model, count in zip(both(family, "eager"), (0, 3 + stays)):
        before = by_steps(copy.deepcopy(model), sequence)
        with pytest.MonkeyPatch.context() as patch, expecting(by_shortcut=count):
            own = functools.partial(change, monkeypatch=patch) if name == "masks" else change
            results.append(by_steps(model, sequence, own))
    expected, actual = results
    assert_close(actual.last_hidden_state, expected.last_hidden_state)
    assert_close(actual.hidden_states, expected.hidden_states)
    assert actual.hidden_states or not torch.allclose(actual[0], before[0], atol=1e-3)


@pytest.mark.parametrize("part", range(3), ids=["input", "mask", "tables"])
def test_a_shortcut_that_differs_from_transformers_is_never_taken(part):
    (plain, ours), prompt, inputs = both("llama", "sdpa"), padded(), Shortcut._inputs

    def mistaken(*arguments):
        hidden, mask, tables = right = inputs(*arguments)
        wrong = hidden * 2, ~mask, tables[::-1]
        return *right[:part], wrong[part], *right[part + 1 :]

    with mock.patch.object(Shortcut, "_inputs", mistaken), expecting(0, 0):
        assert_same_output(*(generate(each, prompt, **EVERYTHING) for each in (ours, plain)))
