"""Runs that are interrupted, saved and resumed, and must end as one that was left alone."""

import signal
import sys
from functools import partial

import pytest
import torch

from ..clients import loops
from ..parts import pipeline, runs
from .signals import handled, is_interrupted, run_with_signal

STEPS = 4
TRAINING = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "weight_decay": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": 0.1}},
}


def plain_engine(stage, zero=None, **more):
    return runs.engine_for(runs.seeded(), runs.config(stage, zero, **TRAINING, **more))


def one_batch(engine):
    if hasattr(engine, "train_batch"):
        engine.train_batch(iter(pipeline.examples(engine.global_steps)))
    else:
        runs.train(engine, [engine.global_steps])


def finished(engine):
    while engine.global_steps < STEPS:
        one_batch(engine)
    weights = runs.weights(engine.module)
    engine.destroy()
    return weights


def check_resumes(make, folder, tries=4):
    """Interrupts the third batch, in turn by Ctrl-C and by a handler that saves at once."""

    def ready():
        engine = make()
        one_batch(engine)
        one_batch(engine)
        if hasattr(engine, "train_batch"):
            return engine, partial(one_batch, engine)
        runs.backward(engine, 2)
        return engine, engine.step

    engine, step = ready()
    count = run_with_signal(step, moment=0)
    expected = finished(engine)
    for attempt in range(1, tries + 1):
        (engine, step), moment = ready(), count * attempt // (tries + 1)
        save = partial(engine.save_checkpoint, str(folder / str(attempt)))
        if attempt % 2:
            assert is_interrupted(step, moment)
            save()
        else:
            with handled(signal.SIGTERM, lambda *_, save=save: save()):
                run_with_signal(step, moment, signal.SIGTERM)
        engine.destroy()
        resumed = make()
        resumed.load_checkpoint(str(folder / str(attempt)))
        assert resumed.global_steps == 3
        torch.testing.assert_close(finished(resumed), expected, rtol=0, atol=0)


def check_forced_exit(folder):
    from _deepwheel.native import interrupts

    interrupts.SECONDS_BEFORE_A_REPEAT = 0
    engine = plain_engine(2)
    one_batch(engine)
    engine.save_checkpoint(str(folder))
    hook = engine.basic_optimizer.register_step_post_hook(
        lambda *_: signal.raise_signal(signal.SIGINT)
    )
    with handled(), pytest.raises(KeyboardInterrupt):
        one_batch(engine)
    hook.remove()
    with pytest.raises(RuntimeError, match="cut the last step short"):
        engine.save_checkpoint(str(folder))
    engine.load_checkpoint(str(folder))
    engine.save_checkpoint(str(folder))


def interrupted_step(folder):
    check_resumes(partial(plain_engine, 2, loops.OFFLOAD, **runs.BF16), folder, tries=2)


class _Regression(torch.nn.Linear):
    def forward(self, inputs):
        return {"loss": super().forward(inputs).square().mean()}


def interrupted_trainer(folder):
    sys.modules.pop("transformers", None)  # The symptom checks hide it.
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Interrupting(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **others):
            if state.global_step == 1:
                signal.raise_signal(signal.SIGINT)

    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = {
        **dict.fromkeys(sizes, "auto"),
        "zero_optimization": runs.config(2)["zero_optimization"],
    }
    arguments = TrainingArguments(
        str(folder), deepspeed=config, gradient_accumulation_steps=2, max_steps=4, report_to=[]
    )
    data = [{"inputs": row} for row in loops.rows(64)]
    trainer = Trainer(_Regression(4, 1), arguments, train_dataset=data, callbacks=[Interrupting])
    with handled(), pytest.raises(KeyboardInterrupt):
        trainer.train()
    counts = trainer.state.global_step, trainer.lr_scheduler.last_epoch
    assert (*counts, trainer.model_wrapped.global_steps) == (2, 2, 2)
    assert "training_step" not in vars(trainer)


CHECKS = (interrupted_step, interrupted_trainer)
