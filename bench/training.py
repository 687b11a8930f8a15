"""The models, configs and plain torch loop that the benchmarks of training share."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tools.paths import BUILD

Iteration = Callable[[Tensor], float]  # trains on a batch, and returns its loss

_CPU = {"device": "cpu"}
_BF16_MASTERS = {"bf16_master_weights_and_grads": True}
SETUPS: dict[str, dict[str, Any]] = {
    "resident": {"zero": {"stage": 2}},
    "zero2": {"zero": {"stage": 2, "offload_optimizer": _CPU}},
    "zero3": {"zero": {"stage": 3, "offload_optimizer": _CPU}},
    "bf16": {
        "zero": {"stage": 2, "offload_optimizer": _CPU},
        "bf16": {**_BF16_MASTERS, "bf16_optimizer_states": True},
    },
    "compact": {
        "zero": {"stage": 2, "offload_optimizer": _CPU},
        "bf16": _BF16_MASTERS,
        "params": {"state_bits": 8},
    },
}


class QuickMatmuls(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Multiplies bfloat16 in float32 and rounds, as torch does, but quickly on any processor."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mm.default and args[0].dtype == torch.bfloat16:
            left, right = args[0].float(), args[1]
            tiles = right.split(max(256, (1 << 21) // len(right)), dim=1)  # to take little memory
            return torch.cat([(left @ each.float()).bfloat16() for each in tiles], dim=1)
        if op is torch.ops.aten.addmm.default:
            return op(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)
        return op(*args, **kwargs or {})


def memory_status(name: str) -> int:
    """Returns a figure of this process from Linux, in bytes."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def add_peers(name: str, *packages: str) -> None:
    """Puts packages on the path, and installs them into a folder of that name the first time."""
    if not (folder := BUILD / "installs" / name).exists():
        install = ("pip", "install", "--quiet", "--no-deps", "--target", str(folder), *packages)
        subprocess.run([sys.executable, "-m", *install], check=True)
    sys.path.append(str(folder))


def on_disk(folder: str) -> dict[str, Any]:
    disk = {"device": "nvme", "nvme_path": folder}
    return {"zero": {"stage": 3, "offload_optimizer": disk, "offload_param": disk}}


def llama(width: int, layers: int, words: int) -> Any:
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": words}
    depth = {"num_hidden_layers": layers, "num_attention_heads": width // 64, "use_cache": False}
    kind: Any = transformers.LlamaForCausalLM
    return kind._from_config(kind.config_class(**shape, **depth), dtype=torch.bfloat16)


def config_of(setup: dict[str, Any], lr: float) -> dict[str, Any]:
    params = {"lr": lr, "weight_decay": 0.0, **setup.get("params", {})}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True, **setup.get("bf16", {})},
        "zero_optimization": setup["zero"],
        "optimizer": {"type": "AdamW", "params": params},
    }


def with_deepspeed(model: Any, setup: dict[str, Any], lr: float) -> Iteration:
    engine = deepspeed.initialize(model=model, config=config_of(setup, lr))[0]

    def iterate(batch: Tensor) -> float:
        loss = engine(batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        return float(loss.detach())

    return iterate


def passes_alone(model: Any, batch: Tensor) -> float:
    model.zero_grad()
    loss = model(batch, labels=batch).loss
    loss.backward()
    return float(loss.detach())


def with_torch(model: Any, lr: float) -> Iteration:
    """Trains with float32 masters, clip_grad_norm_ and fused AdamW."""
    weights = [*model.parameters()]
    masters = [each.detach().float() for each in weights]
    grads = [torch.zeros_like(each) for each in masters]
    for master, grad in zip(masters, grads):
        master.grad = grad
    optimizer = torch.optim.AdamW(masters, lr=lr, weight_decay=0.0, fused=True)

    def iterate(batch: Tensor) -> float:
        loss = passes_alone(model, batch)
        with torch.no_grad():
            torch._foreach_copy_(grads, [each.grad for each in weights])
            torch.nn.utils.clip_grad_norm_(masters, 1.0)
            optimizer.step()
            torch._foreach_copy_(weights, masters)
        return loss

    return iterate
