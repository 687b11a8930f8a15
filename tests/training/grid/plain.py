"""The reference: a cell's run in torch alone, with float32 master weights, in one process."""

import torch

from . import job

WEIGHTS_ALONE = ("no optimizer", "module only", "other groups", *job.WITHOUT_FILES)


class Run:
    def __init__(self, cell, model):
        self.cell, self.model = cell, model
        self.masters = {
            name: param.detach().float().clone().requires_grad_(param.requires_grad)
            for name, param in model.named_parameters()
        }
        named = [(name, each, each.requires_grad) for name, each in self.masters.items()]
        self.optimizer = job.torch_optimizer(cell, job.groups_of(cell, named))
        make = job.warm_up if cell.scheduler == "config" else job.scheduler_for
        self.scheduler = None if cell.scheduler == "none" else make(self.optimizer)

    def step(self, step):
        cell = self.cell
        scale = 256 if cell.dtype == "fp16" else 1
        self.optimizer.zero_grad()
        for rank in range(cell.ranks):
            batches = job.window(cell, step, rank)
            for batch in batches:
                self.model.zero_grad()
                loss = job.loss_of(cell, self.model, self.model, batch, "cpu")
                (loss * scale / len(batches)).backward()
                for name, param in self.model.named_parameters():
                    if param.grad is not None:
                        master, share = self.masters[name], param.grad.float() / scale / cell.ranks
                        master.grad = share if master.grad is None else master.grad + share
        grads = [each.grad for each in self.masters.values() if each.grad is not None]
        is_finite = all(each.isfinite().all() for each in grads)
        assert is_finite != (cell.event.startswith("overflow") and step == job.STEP_OF_EVENT)
        if not is_finite:
            return
        if cell.clip:
            torch.nn.utils.clip_grad_norm_(self.masters.values(), cell.clip)
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        for name, param in self.model.named_parameters():
            param.data.copy_(self.masters[name])


def weights_of(model):
    return {name: param.detach().float().clone() for name, param in model.named_parameters()}


def train(cell):
    """Returns the weights before training and after it."""
    model = job.Model(cell).to(job.dtype_of(cell))
    before, run = weights_of(model), Run(cell, model)
    for step in range(job.STEPS):
        if step == job.STEPS_BEFORE_RESUME and cell.resume in WEIGHTS_ALONE:
            run = Run(job.after_resume(cell), model)
        if step == job.STEPS_BEFORE_RESUME:
            run.cell = job.after_resume(cell)
        run.step(step)
    return before, weights_of(model)
