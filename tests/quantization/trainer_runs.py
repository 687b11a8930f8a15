"""Trainer and engines over a model from Init. Each runs in a fresh process, on one rank or two."""

import torch

from ..clients.loops import forget_state
from ..training.runs import BUCKETS, join
from . import runs

STEPS = 4
ROWS = (torch.arange(28).view(4, 7) * 5 + 3) % 37


def start(folder, rank=0, ranks=1, backend="gloo"):
    import deepspeed

    if backend:
        join(folder, rank, ranks, backend)
    deepspeed.init_distributed(backend)


def opened(folder, name, shards=1, is_plain=False):
    from deepspeed.linear import Init
    from transformers import AutoModelForCausalLM

    from .architectures import QUANTIZATION, lora_for, with_eager_experts

    torch.manual_seed(0)
    configs = () if is_plain else (lora_for(name, base_weight_sharding=shards), QUANTIZATION)
    with Init(*configs):
        return with_eager_experts(AutoModelForCausalLM.from_pretrained(folder))


@torch.no_grad()
def logits(model):
    model.eval()
    return model(ROWS.to(model.device)).logits.cpu()


def save_base(folder, name):
    from .architectures import plain_model

    torch.manual_seed(0)
    plain_model(name).save_pretrained(folder / name)


def fit(folder, name, stage, shards=1, resume=None, **more):
    from deepspeed.accelerator import get_accelerator
    from transformers import Trainer, TrainingArguments

    forget_state()
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    zero = {"stage": stage, "reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 300}
    config = {**dict.fromkeys((*sizes, "gradient_clipping"), "auto"), "zero_optimization": zero}
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    arguments = TrainingArguments(  # first, so that transformers would use zero.Init
        str(folder / f"{name}-{stage}-{shards}-{bool(resume)}"),
        deepspeed=None if stage is None else config,
        use_cpu=get_accelerator().device_name() == "cpu" and ranks == 1 and stage is None,
        learning_rate=0.02,
        optim="adamw_torch",
        max_steps=STEPS,
        save_steps=2,
        per_device_train_batch_size=len(ROWS) // ranks,
        dataloader_pin_memory=False,
        report_to=[],
        **more,
    )
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    model = opened(folder / name, name, shards)
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume)
    assert trainer.is_deepspeed_enabled == (stage is not None)
    return trainer


def check_trainer(folder, name, stage, shards=1):
    """Trains, saves in each way, resumes, and compares them all with the model that was trained."""
    from deepspeed.linear import load_peft_adapter, save_peft_adapter

    from .architectures import assert_same

    trainer = fit(folder, name, stage, shards)
    output, expected = folder / trainer.args.output_dir, logits(trainer.model_wrapped)
    trainer.save_model(output / "by-trainer")
    trainer.model.save_pretrained(output / "by-model")
    trainer.accelerator.wait_for_everyone()
    trainer.model.save_pretrained(
        output / "by-accelerate",
        is_main_process=trainer.accelerator.is_main_process,
        state_dict=trainer.deepspeed._zero3_consolidated_16bit_state_dict()
        if stage == 3
        else trainer.model.state_dict(),
    )
    save_peft_adapter(trainer.model_wrapped, output / "adapter")
    trainer.accelerator.wait_for_everyone()
    del trainer

    resumed = fit(folder, name, stage, shards, str(output / "checkpoint-2"))
    assert_same(logits(resumed.model_wrapped), expected)
    del resumed
    forget_state()

    def reopened(path, **settings):
        from deepspeed.accelerator import get_accelerator
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        unset_hf_deepspeed_config()
        return opened(path, name, **settings).to(get_accelerator().current_device_name())

    base = reopened(folder / name, shards=shards)
    assert (logits(base) - expected).abs().max() > 0.3
    load_peft_adapter(base, output / "adapter")
    assert_same(logits(base), expected)
    for each in ("by-trainer", "by-model", "by-accelerate", f"checkpoint-{STEPS}"):
        assert_same(logits(reopened(output / each, shards=shards)), expected)
        assert_same(logits(reopened(output / each, is_plain=True)), expected)
    return expected


def check_best_model(folder, name):
    """The highest loss counts as best here, so that Trainer goes back to its first checkpoint."""
    from .architectures import assert_same

    choice = {"metric_for_best_model": "loss", "greater_is_better": True, "eval_steps": 2}
    trainer = fit(folder, name, None, load_best_model_at_end=True, eval_strategy="steps", **choice)
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    best = opened(trainer.state.best_model_checkpoint, name, is_plain=True)
    assert_same(logits(trainer.model), logits(best))


def without_an_engine(folder, names):
    for name in names:
        save_base(folder, name)
        check_trainer(folder, name, None)
        check_best_model(folder, name)


def on_ranks(folder, names, rank=0, ranks=1, backend="gloo"):
    start(folder, rank, ranks, backend)
    for name in names:
        if rank == 0:
            save_base(folder, name)
        torch.distributed.barrier()
        setups = [(2, 1), (3, 1)] if ranks == 1 else [(2, 2), (3, 1)]
        first, second = (check_trainer(folder, name, *each) for each in setups)
        torch.testing.assert_close(first, second, rtol=0, atol=0.01)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def every_stage(folder, names):
    """Stage 3 gives stage 2's losses, also where model code reads a weight by itself."""
    from . import architectures

    start(folder)
    zero = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, **BUCKETS}
    for name in names:
        (plain := architectures.plain_model(name)).save_pretrained(folder / name)
        configs, curves = (architectures.lora_for(name), architectures.QUANTIZATION), []
        for stage in (2, 3):
            torch.manual_seed(0)
            model = architectures.opened(type(plain), folder / name, *configs)
            engine = runs.engine_for(model, zero_optimization={"stage": stage, **zero})
            engine.eval()
            for _ in range(3):
                engine.backward(loss := engine(**architectures.inputs(model)).logits.sin().mean())
                engine.step()
                curves.append(loss.item())
        assert curves[2] < curves[0] - 1e-3
        torch.testing.assert_close(curves[3:], curves[:3], rtol=0, atol=1e-5)


def under_zero_init(folder, rank=0, ranks=1):
    """A model from a config, or of plain layers, is partitioned as it is built."""
    import deepspeed
    import pytest
    from deepspeed.linear import Init, LoRAConfig, init_lora, merge_lora
    from transformers import AutoModelForCausalLM

    from .architectures import QUANTIZATION, assert_same, plain_model

    start(folder, rank, ranks)
    config, context = plain_model("llama").config, {"train_micro_batch_size_per_gpu": 1}
    config.pad_token_id = None  # transformers cannot clear that row of a partitioned embedding.

    def building():
        return deepspeed.zero.Init(config_dict_or_path=context, dtype=torch.float32)

    with building(), Init(LoRAConfig(2), QUANTIZATION):
        model = AutoModelForCausalLM.from_config(config)
    weight = model.model.layers[0].mlp.up_proj.weight
    assert (weight.dtype, weight.ds_shape, weight.numel()) == (torch.uint8, (6, 68), 0)
    engine, losses = runs.engine_for(model, 3), []
    for _ in range(3):
        engine.backward(loss := engine(ROWS, labels=ROWS).loss)
        engine.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    model.save_pretrained(folder / "tuned")
    assert_same(logits(opened(folder / "tuned", "llama", is_plain=True)), logits(engine))
    with pytest.raises(ValueError, match="Call save_pretrained"):
        merge_lora(engine)

    with building(), Init(LoRAConfig(2), QUANTIZATION):
        first, second = (
            torch.nn.Linear(*runs.WIDTHS[at:][:2], dtype=torch.float32) for at in (0, 1)
        )
        init_lora(model := torch.nn.Sequential(first, torch.nn.Tanh(), second))
    losses = runs.train(runs.engine_for(model, 3), 4)
    assert losses[-1] < losses[0] - 0.01
    torch.distributed.barrier()
