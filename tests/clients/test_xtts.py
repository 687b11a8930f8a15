"""The GPT of coqui-tts, unchanged and with random weights."""

import copy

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


@torch.no_grad()
def compare_audio_codes():
    from TTS.tts.layers.xtts.gpt import GPT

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


def test_the_same_audio_codes():
    # It cannot generate on transformers 5.27, with DeepSpeed or without.
    path = installs.transformers("5.18.0", "coqui-tts==0.28.0", "torchaudio", "torchcodec")
    in_fresh_process(compare_audio_codes, path=path)
