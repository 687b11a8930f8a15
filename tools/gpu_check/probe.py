"""Prints what torch finds on this machine, and saves it as machine.json for the plan."""

import json
import platform
from pathlib import Path

import torch


def main() -> None:
    found = f"Python {platform.python_version()}, torch {torch.__version__}"
    memory = 0
    if has_gpu := torch.cuda.is_available():
        memory = torch.cuda.mem_get_info()[0]
        found += f", {torch.cuda.get_device_name()} with {memory >> 20} MiB free"
    print(found)
    facts = {"has_gpu": has_gpu, "free_gpu_bytes": memory, "description": found}
    Path("machine.json").write_text(json.dumps(facts), encoding="utf-8")


if __name__ == "__main__":
    main()
