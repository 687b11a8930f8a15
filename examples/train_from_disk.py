"""Trains a model whose optimizer state is several times the memory that the process may use.

ZeRO-Infinity keeps the state and the parameters on disk. The defaults need 11 GB free there.
"""

from __future__ import annotations

import argparse
import gc
import tempfile
import time
from pathlib import Path

import deepspeed
import torch
from single_process import TEXT, configuration, peak_bytes
from torch import Tensor, nn

CONTEXT, BATCH = 8, 4


class Block(nn.Module):
    def __init__(self, width: int, scale: float) -> None:
        super().__init__()
        self.norm, self.linear, self.scale = nn.LayerNorm(width), nn.Linear(width, width), scale

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.linear(self.norm(x))
        return x + self.scale * nn.functional.gelu(change)


def next_byte_model(width: int, layers: int) -> nn.Module:
    blocks = (Block(width, 1 / layers) for _ in range(layers))
    embedding = nn.Embedding(256, width // CONTEXT)
    return nn.Sequential(embedding, nn.Flatten(), *blocks, nn.Linear(width, 256))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to use")
    parser.add_argument("--memory", type=int, default=2400, help="MB; it stops if it has used more")
    parser.add_argument("--layers", type=int, default=144)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    windows = torch.tensor([*TEXT.read_bytes()]).unfold(0, CONTEXT + 1, 1)[:BATCH]

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        disk = {"device": "nvme", "nvme_path": folder}
        zero = {"stage": 3, "offload_optimizer": disk, "offload_param": disk}
        config = configuration(BATCH, {"lr": 2e-4}, zero_optimization=zero, bf16={"enabled": True})
        torch.manual_seed(0)
        with deepspeed.zero.Init(config_dict_or_path=config):  # Each layer goes to disk at once.
            model = next_byte_model(options.width, options.layers)
        engine = deepspeed.initialize(model=model, config=config)[0]
        windows = windows.to(engine.device)
        for step in range(1, options.steps + 1):
            start = time.perf_counter()
            loss = nn.functional.cross_entropy(engine(windows[:, :-1]).float(), windows[:, -1])
            engine.backward(loss)
            engine.step()
            print(f"step {step}: loss {loss.item():.3f}, {time.perf_counter() - start:.1f} s")
            if peak_bytes() / 1e6 > options.memory:
                break
        files = Path(folder).rglob("optimizer/*/*.swp")
        state = sum(each.stat().st_size for each in files) / 1e6
        # Windows cannot delete the folder while the engine or the model holds a lock in it.
        engine.destroy()
        del engine, model, loss
        gc.collect()
    if (peak := peak_bytes() / 1e6) > options.memory:
        raise SystemExit(f"It used {peak:.0f} MB. Raise --memory, or lower --layers.")
    print(f"optimizer state {state:.0f} MB, {state / options.memory:.1f} times the memory allowed")
    print(f"peak memory {peak_bytes() / 1e6:.0f} MB of {options.memory}")


if __name__ == "__main__":
    main()
