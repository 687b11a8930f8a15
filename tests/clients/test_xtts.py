"""The GPT of coqui-tts, unchanged and with random weights."""

import copy
import sys
import types
from unittest import mock

import pytest
import torch

from ..support import installs
from ..support.processes import in_fresh_process

WAYS = (
    {"do_sample": False},
    {"do_sample": False, "num_beams": 3},
    {
        "do_sample": True,
        "top_k": 50,
        "top_p": 0.85,
        "temperature": 0.75,
        "repetition_penalty": 10.0,
    },
)


def open_only_the_gpt(folder):
    """Makes the packages above XTTS's GPT empty, since they import the whole audio stack."""
    for name in ("TTS", "TTS.tts", "TTS.tts.layers", "TTS.utils"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
    for name in ("torchaudio", "trainer", "trainer.generic_utils"):  # The GPT uses none of them.
        sys.modules[name] = mock.MagicMock(__spec__=mock.Mock())


def streamed(model, voice, text):
    """Returns each code with its latent, as Xtts.inference_stream() gets them."""
    torch.manual_seed(1)
    options = {"output_attentions": False, "output_hidden_states": True, **WAYS[-1]}
    options.update(num_beams=1, num_return_sequences=1, return_dict_in_generate=True)
    return [*model.get_generator(model.compute_embeddings(voice, text), **options)]


@torch.no_grad()
def compare_audio_codes(folder):
    open_only_the_gpt(folder)
    from TTS.tts.layers.xtts.gpt import GPT
    from TTS.tts.layers.xtts.stream_generator import init_stream_support

    from ..inference.models import assert_close, native_calls, randomized

    torch.manual_seed(0)
    # With use_deepspeed=True, XTTS rounds its weights to float16 and then computes in float32.
    plain = (
        randomized(GPT(layers=3, model_dim=128, heads=4, max_mel_tokens=60, number_text_tokens=300))
        .half()
        .float()
    )
    ours = copy.deepcopy(plain)
    plain.init_gpt_for_inference()
    ours.init_gpt_for_inference(use_deepspeed=True)
    for model in (plain, ours):  # XTTS gives a wrong size, at which some beam searches stop.
        model.gpt_inference.config.vocab_size = model.num_audio_tokens
    voice, text = torch.randn(1, 32, 128), torch.randint(1, 255, (1, 24))

    def codes(model, options):
        torch.manual_seed(1)
        return model.generate(voice, text, **options)

    for options in WAYS:
        with native_calls() as calls:
            actual = codes(ours, options)
        assert calls.count("dw_program_run") >= actual.shape[1] - 1 > 50
        assert torch.equal(actual, codes(plain, options))
    assert actual.unique().numel() > 50

    # The vocoder's input comes from a second pass, through the layers that the engine shares.
    arguments = text, torch.tensor([24]), actual, torch.tensor([actual.shape[1] * 1024])
    assert_close(
        *(each(*arguments, cond_latents=voice, return_latent=True) for each in (ours, plain))
    )

    init_stream_support()
    with native_calls() as calls:
        pieces = streamed(ours, voice, text)
    assert calls.count("dw_program_run") >= len(pieces) - 1 > 50
    assert_close(pieces, streamed(plain, voice, text))


# No coqui-tts can generate on transformers 5.27, with DeepSpeed or without.
@pytest.mark.parametrize(
    ("transformers", "coqui"),
    [
        *((each, "0.22.1") for each in ("4.31.0", "4.36.2")),
        *((each, "0.27.1") for each in ("4.52.1", "4.55.4")),
        ("5.18.0", "0.28.0"),
    ],
)
def test_the_same_audio_codes(transformers, coqui):
    folder = installs.alone(f"coqui-tts=={coqui}")
    in_fresh_process(compare_audio_codes, folder, path=installs.transformers(transformers))
