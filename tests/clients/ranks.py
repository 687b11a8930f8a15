"""What each of two CPU ranks runs. A launcher starts it as a module, with a folder."""

import os
import sys
from pathlib import Path

import pytest
import torch

from ..training import runs
from . import loops

STEPS, RATE, EPS = 3, 0.01, 1e-3
ROWS = runs.batches(2 * loops.BATCH * loops.WINDOW)[0]  # One window, so their order is no matter.
# No first token is predicted, but Trainer would count it when it averages GPT-2's loss.
LABELS = ROWS.index_fill(1, torch.tensor(0), -100)


def with_accelerate(folder, stage):
    accelerator, data = loops.accelerator_for(stage), loops.rows(12)  # The last window is short.
    assert accelerator.is_main_process == (os.environ["RANK"] == "0")
    accelerator.wait_for_everyone()
    expected = loops.plain(data, ranks=2)
    loops.assert_same(loops.train(accelerator, data, save_to=folder), expected)

    loader = accelerator.prepare_data_loader(torch.utils.data.DataLoader(torch.arange(7), 2))
    assert torch.cat([*map(accelerator.gather_for_metrics, loader)]).tolist() == [*range(7)]
    loops.assert_same(loops.train(loops.accelerator_for(stage), data, resume_from=folder), expected)


def plain_gpt2():
    net = runs.model()
    optimizer = torch.optim.AdamW(net.parameters(), RATE, eps=EPS, weight_decay=0)
    for _ in range(STEPS):
        net(ROWS, labels=LABELS).loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), loops.CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return net


def fit(folder, stage, use_cpu, resume=None):
    from transformers import GPT2LMHeadModel, Trainer, TrainingArguments

    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    zero = {"stage": stage, "reduce_bucket_size": "auto", **loops.OFFLOAD}
    zero.update(stage3_gather_16bit_weights_on_model_save=True, stage3_prefetch_bucket_size=1000)
    loops.forget_state()
    arguments = TrainingArguments(
        str(folder / "out"),
        deepspeed={
            **dict.fromkeys((*sizes, "gradient_clipping"), "auto"),
            "zero_optimization": zero,
        },
        use_cpu=use_cpu,
        learning_rate=RATE,
        adam_epsilon=EPS,
        lr_scheduler_type="constant",
        max_grad_norm=loops.CLIP,
        num_train_epochs=STEPS,
        per_device_train_batch_size=loops.BATCH,
        per_device_eval_batch_size=loops.BATCH,
        gradient_accumulation_steps=loops.WINDOW,
        save_strategy="no" if resume else "epoch",
        report_to=[],
    )
    net = GPT2LMHeadModel.from_pretrained(folder / "base")
    assert hasattr(net.lm_head.weight, "ds_id") == (stage == 3)
    data = [{"input_ids": row, "labels": labels} for row, labels in zip(ROWS, LABELS)]
    trainer = Trainer(net, arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume)
    assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
    return trainer


def with_trainer(folder, stage, use_cpu):
    """`folder` must hold the first weights, under base."""
    from safetensors.torch import load_file

    plain, rank = plain_gpt2(), os.environ["RANK"]
    trainer = fit(folder, stage, use_cpu)
    loops.assert_same(loops.weights(trainer.model), loops.weights(plain))
    expected_loss = plain(ROWS, labels=LABELS).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected_loss, abs=1e-4)

    trainer.save_model(str(folder / f"saved{rank}"))
    file = folder / f"saved{rank}" / "model.safetensors"
    assert file.exists() == (rank == "0")
    if rank == "0":
        saved = load_file(file)
        for name, value in plain.named_parameters():
            loops.assert_same(saved[name], value.detach())

    resumed = fit(folder, stage, use_cpu, resume=str(folder / "out" / "checkpoint-1"))
    loops.assert_same(loops.weights(resumed.model), loops.weights(plain))


if __name__ == "__main__":
    with_accelerate(Path(sys.argv[-1]), stage=2)
