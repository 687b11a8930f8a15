"""A Stable Diffusion pipeline goes through init_inference() unchanged, but for its dtype."""

import copy

import pytest
import torch

from ..support import installs
from ..support.processes import in_fresh_process


def tiny_pipeline():
    import diffusers
    import transformers

    blocks = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        **blocks,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        **blocks,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(num_hidden_layers=1, **sizes))
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    tokenizer = transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=8)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = (each.eval() for each in (vae, text))
    return diffusers.StableDiffusionPipeline(
        *parts, tokenizer, unet.eval(), scheduler, None, None, requires_safety_checker=False
    )


def compare_images():
    import deepspeed

    def image(pipeline):
        options = {"num_inference_steps": 2, "output_type": "pt"}
        return pipeline("a", generator=torch.Generator().manual_seed(0), **options).images

    torch.manual_seed(0)
    plain = tiny_pipeline()
    for dtype in (torch.float32, torch.float16):
        with pytest.warns(UserWarning, match="StableDiffusionPipeline has none. It runs as it is"):
            engine = deepspeed.init_inference(
                copy.deepcopy(plain), dtype=dtype, replace_with_kernel_inject=True
            )
        actual = image(engine)
        assert (engine.unet.dtype, actual.std() > 0.01) == (dtype, True)
        assert torch.equal(actual, image(plain.to(dtype)))


def test_stable_diffusion():
    needs = ("importlib_metadata", "zipp", "pillow")
    in_fresh_process(compare_images, path=installs.alone("diffusers==0.44.0", *needs))
