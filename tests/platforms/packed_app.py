"""An app that trains from disk, saves and resumes. Tests run it packed, and in portable Pythons.

Its arguments are a folder to write in, and then any folders of libraries that were not packed.
"""

import sys
from contextlib import redirect_stdout
from importlib.machinery import PathFinder
from importlib.metadata import version
from pathlib import Path

_, OUTPUT, *LIBRARIES = sys.argv


class StandardSubmodules:
    """Finds those that only the libraries outside use, which PyInstaller has therefore left out."""

    def find_spec(self, name, path, target=None):
        parents = name.split(".")[:-1]
        if parents and parents[0] in sys.stdlib_module_names:
            return PathFinder.find_spec(name, [str(Path(each, *parents)) for each in LIBRARIES])
        return None


def main():
    import deepspeed
    import torch
    from _deepwheel.native import library

    torch.manual_seed(0)
    disk = {"device": "nvme", "nvme_path": OUTPUT}
    config = {
        "train_batch_size": 4,
        "optimizer": {"type": "Adam", "params": {"lr": 0.05}},
        "zero_optimization": {"stage": 3, "offload_optimizer": disk},
    }
    engine, x = deepspeed.initialize(model=torch.nn.Linear(8, 1), config=config)[0], torch.eye(4, 8)
    losses = []
    for step in range(3):
        if step == 1:
            engine.save_checkpoint(OUTPUT)
        if step == 2:
            engine.load_checkpoint(OUTPUT)
        engine.backward(loss := (engine(x) - 3).square().mean())
        engine.step()
        losses.append(loss.item())
    assert losses[0] > losses[1] == losses[2], losses
    assert library.info().optimizer_calls
    Path(OUTPUT, "result").write_text(f"{version('deepspeed')}\n{library.PATH}", encoding="utf-8")


if __name__ == "__main__":
    sys.meta_path.append(StandardSubmodules())
    sys.path += LIBRARIES
    with redirect_stdout(None):  # as in a program with no console
        main()
