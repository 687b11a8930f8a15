"""A cell's model, data and optimizer, which the run in DeepSpeed and the plain one share."""

import dataclasses
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH, ROWS = 13, 35, 6  # Odd sizes make ZeRO pad.
STEPS, STEPS_BEFORE_RESUME, STEP_OF_EVENT = 6, 3, 1
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# With so large an eps a step grows with the gradient, so that a gradient of the wrong size shows.
ADAM = {"lr": 0.2, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.05}
WARM_UP = {"warmup_min_lr": 0.1, "warmup_max_lr": 0.3, "warmup_num_steps": 3}
WITHOUT_FILES = (
    "load_state_dict",
    "through .data",
    "one value through .data",
    "assigned to .data",
    "put back after a save",
)


def dtype_of(cell):
    return DTYPES[cell.dtype[:4]]


def after_resume(cell):
    """Returns the settings with which a run goes on from its checkpoint."""
    if cell.resume == "other groups":
        return dataclasses.replace(cell, groups="two" if cell.groups == "one" else "one")
    return (
        dataclasses.replace(cell, clip=0.2 - cell.clip) if cell.resume == "other clipping" else cell
    )


class Block(nn.Module):
    def __init__(self, has_lora):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH)
        self.lora = has_lora and nn.Sequential(nn.Linear(WIDTH, 9, bias=False), nn.Linear(9, WIDTH))

    def forward(self, hidden):
        return hidden + (self.base(hidden) + (self.lora(hidden) if self.lora else 0)).tanh()


class Model(nn.Module):
    def __init__(self, cell, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.kind, has_lora = cell.weights, cell.weights.startswith("lora")
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.embedding.weight.data.mul_(0.3)
        self.blocks = nn.ModuleList(Block(has_lora) for _ in range(3))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)
        self.norm.requires_grad_(False)  # Steps as small as these would be lost in its ones.
        if self.kind == "tied":
            self.head.weight = self.embedding.weight
        if self.kind == "frozen":
            self.blocks[1].requires_grad_(False)
        if self.kind == "idle":
            self.unused = nn.Linear(WIDTH, 3)
        if has_lora:
            for name, param in self.named_parameters():
                param.requires_grad_("lora" in name)
        if cell.event == "overflow in a bias":
            bias = self.blocks[0].lora[1].bias if has_lora else self.head.bias
            bias.register_hook(lambda grad: grad * torch.inf if self.spoils else grad)

    def forward(self, words, skipped):
        hidden = self.embedding(words)
        is_reentrant = self.kind in ("lora reentrant", "lora twice")
        if is_reentrant:
            hidden.requires_grad_()  # as transformers' enable_input_require_grads() does
        again = [self.blocks[0]] if self.kind == "lora twice" else []
        for index, block in enumerate([*self.blocks, *again]):
            if self.kind.startswith("lora"):
                hidden = checkpoint(block, hidden, use_reentrant=is_reentrant)
            elif index != skipped:
                hidden = block(hidden)
        # Kept aside, as a router keeps its auxiliary loss.
        self.penalty = hidden.float().square().mean()
        return nn.functional.cross_entropy(
            self.head(self.norm(hidden)).float(), (words * 5) % WORDS
        )


class Batch(NamedTuple):
    words: torch.Tensor
    skipped: object  # the index of a block that does not run, or None
    factor: float  # of the loss
    spoils: bool  # whether one bias gets an infinite gradient, which only one rank then holds


def _skipped(cell, step, rank, index, size):
    if cell.weights == "routed":  # Each rank leaves out a different block.
        return (step + rank + index) % 3
    # One block sits out the first step, a later one, and the first or last batch of others.
    at_an_end = size > 1 and (step, index) in ((1, 0), (2, size - 1), (4, size - 1))
    return 1 if cell.weights == "idle" and (step in (0, 3) or at_an_end) else None


def window(cell, step, rank):
    """Returns the batches of one rank for one step."""
    sizes = {"none": 1, "three": 3, "two backwards": 2, "two losses": 1}
    size = sizes.get(cell.accumulation, (2, 4, 1)[step % 3])
    batches = []
    for index in range(size):
        source = torch.Generator().manual_seed(100 * step + 10 * index + rank)
        factor = 1.0
        if step == STEP_OF_EVENT and cell.event == "zero loss":
            factor = 0.0
        is_chosen = (step, index, rank) == (STEP_OF_EVENT, 0, cell.ranks - 1)
        if is_chosen and cell.event == "overflow":
            factor = 1e20
        words = torch.randint(WORDS, (ROWS,), generator=source)
        skipped = _skipped(cell, step, rank, index, size)
        spoils = is_chosen and cell.event == "overflow in a bias"
        batches.append(Batch(words=words, skipped=skipped, factor=factor, spoils=spoils))
    return batches


def loss_of(cell, call, model, batch, device):
    model.spoils = batch.spoils
    loss = call(batch.words.to(device), batch.skipped)
    return batch.factor * (loss + model.penalty if cell.loss == "penalty" else loss)


def groups_of(cell, named):
    """Returns the optimizer's groups for (name, parameter, is trained) triples."""
    everything = [param for _, param, _ in named]  # Frozen ones too, as from model.parameters().
    trained = [(name, param) for name, param, is_trained in named if is_trained]
    if cell.groups == "one":
        return [{"params": everything}]
    weights = {"params": [param for name, param in trained if "bias" not in name]}
    biases = {"params": [param for name, param in trained if "bias" in name]}
    biases.update(lr=0.1, weight_decay=0.0)
    if cell.groups == "two":
        return [weights, biases]
    frozen = [param for _, param, is_trained in named if not is_trained]
    return [{"params": frozen if cell.groups == "one frozen" else [], "lr": 0.7}, weights, biases]


def torch_optimizer(cell, groups):
    if cell.optimizer == "SGD":
        return torch.optim.SGD(groups, lr=0.2, momentum=0.5, weight_decay=0.05)
    if cell.optimizer == "Adagrad":
        return torch.optim.Adagrad(groups, lr=0.2, eps=0.2, lr_decay=0.1, weight_decay=0.01)
    return (torch.optim.Adam if cell.optimizer == "config Adam" else torch.optim.AdamW)(
        groups, **ADAM
    )


def warm_up(optimizer):
    """DeepSpeed's WarmupLR with these settings: it starts to rise after its first step."""

    def rate(step):
        low, high, steps = (WARM_UP[f"warmup_{key}"] for key in ("min_lr", "max_lr", "num_steps"))
        return low + (high - low) * min(max(step - 1, 0) / steps, 1)

    factors = [lambda step, lr=group["lr"]: rate(step) / lr for group in optimizer.param_groups]
    return torch.optim.lr_scheduler.LambdaLR(optimizer, factors)


def scheduler_for(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (0.5, 1.0, 0.7)[step % 3])
