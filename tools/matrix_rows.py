"""The environments that `dev.py matrix` tries, and what it checks in each."""

from __future__ import annotations

from dataclasses import dataclass

from deepwheel.release.matrix import RELEASES

NEWEST_TORCH, NEWEST_TRANSFORMERS = "2.16.0", "5.27.1"


@dataclass(frozen=True)
class Row:
    deepspeed: str
    python: str
    torch: str = NEWEST_TORCH
    transformers: str = NEWEST_TRANSFORMERS
    system: str = "Linux"  # or Wine
    is_corner: bool = False  # CI runs these.
    with_ranks: bool = False  # That check takes as long as all the others.

    @property
    def checks(self) -> dict[str, tuple[str, ...]]:
        is_whole = self.with_ranks or self.is_corner or self.system == "Wine"
        return {name: each for name, each in CHECKS.items() if is_whole or name != "Several ranks"}

    @property
    def name(self) -> str:
        return f"{self.system}-ds{self.deepspeed}-py{self.python}-torch{self.torch}".lower()

    @property
    def numpy(self) -> int:
        return 1 if self.torch.startswith(("2.1.", "2.2.")) else 2

    @property
    def requirements(self) -> list[str]:
        accelerate = "accelerate==0.25.0" if self.transformers == "4.36.2" else "accelerate>=1"
        pins = [f"torch=={self.torch}", f"transformers=={self.transformers}"]
        return [*pins, f"numpy=={self.numpy}.*", accelerate, "pytest", "pip"]


# Rows with the same system and Python share an environment, which each changes in place. So a
# row that differs from the one before in torch alone also shows that no reinstall is needed.
ROWS = (
    Row("0.11.2", "3.9", "2.1.2", "4.36.2", is_corner=True),
    Row("0.18.9", "3.9", "2.1.2", "4.36.2"),
    Row("0.19.9", "3.9", "2.1.2", "4.36.2"),
    Row("0.17.5", "3.9", "2.7.1", "4.52.1"),
    Row("0.17.5", "3.9", "2.8.0", "4.52.1"),
    Row("0.20.4", "3.9", "2.8.0", "4.52.1"),
    Row("0.11.2", "3.10", "2.1.2", "4.36.2"),
    Row("0.20.4", "3.10", "2.1.2", "4.36.2"),
    Row("0.17.5", "3.10", "2.2.2", "4.36.2"),
    Row("0.14.0", "3.10", "2.4.1", "4.36.2", with_ranks=True),
    Row("0.17.1", "3.11", "2.8.0", "4.52.1", with_ranks=True),
    Row("0.17.5", "3.12", "2.7.1", "4.52.1"),
    Row("0.17.5", "3.12", "2.8.0", "4.52.1"),
    *(Row(each.version, "3.13") for each in reversed(RELEASES[1:-1])),
    Row("0.11.2", "3.14"),
    Row("0.20.4", "3.14", is_corner=True),
    Row("0.11.2", "3.10", "2.1.2", "4.36.2", "Wine"),
    Row("0.17.1", "3.11", "2.8.0", "4.52.1", "Wine"),
    Row("0.20.4", "3.12", system="Wine"),
)

# By the column in the docs' table.
CHECKS = {
    "Commands": ("tests/compat/test_commands.py",),
    "Training and checkpoints": (
        "tests/training/test_engine.py::test_every_optimizer_follows_torch_and_resumes",
        "tests/distributed/test_starting.py::test_trainer_with_plain_python",
    ),
    "Disk": ("tests/disk/test_training.py::test_a_run_follows_torch_and_resumes[float32]",),
    "Several ranks": (
        "tests/distributed/test_collectives.py::test_every_collective",
        "tests/distributed/test_starting.py::test_the_launcher_trains_two_ranks",
    ),
    "Inference": (
        "tests/inference/test_generation.py::test_greedy_tokens_through_the_engine_and_the_module",
        "tests/inference/test_generation.py::test_beams_with_few_rows",
        "tests/inference/test_generation.py::test_prompts_given_as_embeddings",
    ),
}
