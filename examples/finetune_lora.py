"""Teaches SmolLM2-135M a few answers with LoRA over an FP8 base, and uses it without DeepSpeed.

Three processes run in turn. The first trains with Trainer and stops halfway. The second resumes,
finishes and exports. The third cannot import DeepSpeed, and generates from what was exported.
Downloads the model (270 MB) from Hugging Face the first time.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

LESSONS = {
    "What is deepwheel?": "It is DeepSpeed in one wheel, with no compiler.",
    "How large is an FP8 base?": "It takes half the memory of bfloat16.",
}


def prompt_for(tokenizer: Any, question: str) -> list[int]:
    return tokenizer(f"Question: {question}\nAnswer:").input_ids  # type: ignore[no-any-return]


def row_for(tokenizer: Any, question: str, answer: str) -> dict[str, list[int]]:
    prompt = prompt_for(tokenizer, question)
    reply = [*tokenizer(f" {answer}", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def train(name: str, output: Path, steps: int, is_resumed: bool) -> None:
    import torch
    import transformers
    from deepspeed.linear import Init, LoRAConfig, QuantizationConfig, save_peft_adapter

    class StopHalfway(transformers.TrainerCallback):  # type: ignore[misc]
        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop = not is_resumed

    transformers.set_seed(0)
    with Init(LoRAConfig(lora_r=8), QuantizationConfig()):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    arguments = transformers.TrainingArguments(
        str(output),
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        max_steps=steps,
        save_steps=steps // 2,
        logging_steps=len(LESSONS),
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    rows = [row_for(tokenizer, *each) for each in LESSONS.items()]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[StopHalfway()]
    )
    trainer.train(str(output / f"checkpoint-{steps // 2}") if is_resumed else None)
    print(f"Stopped after step {trainer.state.global_step}.")
    if is_resumed:
        trainer.save_model(str(output / "model"))
        save_peft_adapter(model, output / "adapter")
        print(f"Wrote {output / 'model'}, and {output / 'adapter'} for PEFT.")


def generate(name: str, output: Path) -> None:
    sys.modules["deepspeed"] = None  # type: ignore[assignment]  # Importing it now fails.
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for label, source in (("untuned", name), ("tuned", output / "model")):
        model: Any = AutoModelForCausalLM.from_pretrained(source)
        tokenizer = AutoTokenizer.from_pretrained(source)
        for question in LESSONS:
            prompt = torch.tensor([prompt_for(tokenizer, question)])
            tokens = model.generate(prompt, attention_mask=prompt >= 0, max_new_tokens=20)
            answer = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
            print(f"{label}: {question}{answer.splitlines()[0]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a folder for checkpoints and the tuned model")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("To stop halfway, --steps must be at least 2.")
    halves = (partial(train, steps=options.steps, is_resumed=each) for each in (False, True))
    for job in (*halves, partial(generate)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(job, options.model, options.output).result()


if __name__ == "__main__":
    main()
