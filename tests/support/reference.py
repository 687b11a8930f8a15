"""The optimizers that torch lacks, from their published formulas. Meant for float64."""

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.9, 0.999), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            blend, memory = group["betas"]
            for param in (each for each in group["params"] if each.grad is not None):
                state = self.state[param]
                mean = state.get("exp_avg", 0.0)
                sign = torch.sign(blend * mean + (1 - blend) * param.grad)
                param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * sign)
                state["exp_avg"] = memory * mean + (1 - memory) * param.grad


class Lamb(torch.optim.Optimizer):
    """With DeepSpeed's conventions: bias correction scales the step, and trust is clamped."""

    def __init__(self, params, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        self.trust = []
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for param in (each for each in group["params"] if each.grad is not None):
                state = self.state[param]
                step = state.get("step", 0) + 1
                mean = beta1 * state.get("exp_avg", 0.0) + (1 - beta1) * param.grad
                square = beta2 * state.get("exp_avg_sq", 0.0) + (1 - beta2) * param.grad**2
                state.update(step=step, exp_avg=mean, exp_avg_sq=square)
                move = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * param
                is_defined = param.norm() > 0 and move.norm() > 0
                trust = float((param.norm() / move.norm()).clamp(0.01, 10)) if is_defined else 1.0
                param -= group["lr"] * trust * (1 - beta2**step) ** 0.5 / (1 - beta1**step) * move
                self.trust.append(trust)
