"""Replaces each optimizer's step with one that checks everything, then makes one native call.

DeepSpeed's steps call the op once for each tensor, so a bad tensor leaves a model half updated.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from types import GeneratorType, ModuleType
from typing import Any, Optional

import torch

from ...native.abi import Rule
from ...native.interrupts import deferred
from ...native.optimizers.batch import Options
from ...native.optimizers.versions import mark_changed
from ...native.tensors import check_if_dense
from ...ops import cpu_adam as adam_op
from ...ops import fused_lamb as lamb_op
from ...ops.whole_step import WholeStep
from ..patching import Function, optimizer_class, wrap
from . import precision
from .maximize import sign

Closure = Optional[Callable[[], Any]]
Group = dict[str, Any]

# A CPU optimizer's class has this attribute if its step() is ours. While ZeRO's offloaded update
# sets it on an instance, step() hands each master to that function.
UPDATE = "_deepwheel_update"


@contextmanager
def _stock_loop(optimizer: Any) -> Iterator[None]:
    """Makes one of DeepSpeed's own loops follow `maximize`, and marks its weights as changed.

    The loops give the op no sign, and pass `param.data`, which has its own version counter.
    """
    precision.refuse_stock_loop(optimizer)
    stepped = [
        (param, sign(group))
        for group in optimizer.param_groups
        for param in group["params"]
        if param.grad is not None
    ]
    for param, _ in stepped:  # The loops convert and copy tensors before the op sees them.
        check_if_dense(
            "a parameter, or its gradient or state",
            [param, param.grad, *optimizer.state.get(param, {}).values()],
        )
    flipped = [(param.grad, param.grad.data) for param, factor in stepped if factor < 0]
    with deferred():
        try:
            for grad, values in flipped:
                grad.data = -values
            yield
        finally:
            for grad, values in flipped:
                grad.data = values
            mark_changed([param for param, _ in stepped])


def _replace_step(module: ModuleType) -> Callable[[Function], None]:
    optimizer = optimizer_class(module)

    def install(step: Function) -> None:
        theirs, ours = (inspect.signature(each).parameters for each in (optimizer.step, step))
        if unknown := theirs.keys() - ours.keys() - {"fp16_param_groups"}:
            raise LookupError(f"its step takes {', '.join(sorted(unknown))}")

        def old_step(
            original: Function, self: Any, closure: Closure = None, fp16_param_groups: Any = None
        ) -> Any:
            if fp16_param_groups is None:
                return step(original, self, closure)
            loss = _loss(closure)
            with _stock_loop(self):
                original(self, None, fp16_param_groups)  # One op call for each tensor.
            return loss

        wrap(optimizer, "step")(old_step if "fp16_param_groups" in theirs else step)

    return install


def _loss(closure: Closure) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def _adam_options(group: Group, adamw: bool, grad_scale: float = 1.0) -> Options:
    if group.get("amsgrad"):
        raise ValueError("amsgrad is not supported. Turn it off, or use torch.optim.AdamW.")
    beta1, beta2 = group["betas"]
    # A group loaded from torch's AdamW lacks this key, and torch always applies bias correction.
    corrected = group.get("bias_correction", True)
    scale = grad_scale * sign(group)
    return adam_op.options(
        group["lr"], beta1, beta2, group["eps"], group["weight_decay"], corrected, adamw, scale
    )


def _lion_options(group: Group) -> Options:
    beta1, beta2 = group["betas"]
    return Options(
        group["lr"], beta1, beta2, weight_decay=group["weight_decay"], grad_scale=sign(group)
    )


def _adagrad_options(group: Group) -> Options:
    return Options(
        group["lr"], eps=group["eps"], weight_decay=group["weight_decay"], grad_scale=sign(group)
    )


def _step_on_cpu(optimizer: Any, rule: Rule, options_of: Callable[[Group], Options]) -> None:
    # DeepSpeedCPULion stores a second moment that it never uses; checkpoint tools expect it.
    keys = precision.state_keys(optimizer, Rule.ADAM if rule is Rule.LION else rule)
    groups = optimizer.param_groups
    options = [precision.prepare(optimizer, group, options_of(group)) for group in groups]
    if update := vars(optimizer).get(UPDATE):
        for group, own in zip(groups, options):
            for master in group["params"]:
                update(master, rule, own, keys)
        return
    fp32_state = optimizer.fp32_optimizer_states
    whole = WholeStep(optimizer, rule, cpu_only=True, fp32_state=fp32_state, state_keys=keys)
    for group, own in zip(groups, options):
        whole.add_group(group, own)
    whole.run()


def _on_subgroup(
    original: Function, self: Any, number: object = None, closure: Closure = None, **named: object
) -> Any:
    loss = _loss(closure)
    with _stock_loop(self):
        original(self, *([] if number is None else [number]), **named)
    return loss


def cpu_adam(module: ModuleType) -> None:
    """Makes DeepSpeedCPUAdam.step one native call. It refuses amsgrad, which 0.17.5 ignores."""
    setattr(module.DeepSpeedCPUAdam, UPDATE, None)

    @_replace_step(module)
    def _(
        original: Function,
        self: Any,
        closure: Closure = None,
        grad_scale: float = 1.0,
        bf16_copy: object = None,
    ) -> Any:
        loss = _loss(closure)
        if bf16_copy is None:
            _step_on_cpu(self, Rule.ADAM, lambda g: _adam_options(g, self.adam_w_mode, grad_scale))
        else:  # This mode steps in chunks, and runs caller code between them.
            with _stock_loop(self):
                original(self, None, grad_scale, bf16_copy)
        return loss

    for name in ("step_subgroup", "rollback_subgroup"):
        if hasattr(module.DeepSpeedCPUAdam, name):
            wrap(module.DeepSpeedCPUAdam, name)(_on_subgroup)


def _plain_cpu_step(module: ModuleType, rule: Rule, options_of: Callable[[Group], Options]) -> None:
    setattr(optimizer_class(module), UPDATE, None)

    @_replace_step(module)
    def _(original: Function, self: Any, closure: Closure = None) -> Any:
        loss = _loss(closure)
        _step_on_cpu(self, rule, options_of)
        return loss


def cpu_adagrad(module: ModuleType) -> None:
    """Makes DeepSpeedCPUAdagrad.step one native call.

    It sums repeated indices in a sparse gradient, which stock cannot handle.
    """
    _plain_cpu_step(module, Rule.ADAGRAD, _adagrad_options)


def cpu_lion(module: ModuleType) -> None:
    """Makes DeepSpeedCPULion.step one native call. The state keeps stock's unused second moment."""
    _plain_cpu_step(module, Rule.LION, _lion_options)


def _fused_step(
    module: ModuleType, rule: Rule, options_of: Callable[[Any, Group], Options]
) -> None:
    @_replace_step(module)
    def _(
        original: Function,
        self: Any,
        closure: Closure = None,
        grads: object = None,
        output_params: object = None,
        scale: object = None,
        grad_norms: object = None,
        grad_scaler: object = None,
    ) -> Any:
        if any(each is not None for each in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(f"{type(self).__name__}.step takes only a closure")
        loss = _loss(closure)
        whole = WholeStep(self, rule, state_keys=precision.state_keys(self, rule))
        for group in self.param_groups:
            if group["params"]:
                options = precision.prepare(self, group, options_of(self, group))
                # ZeRO's elastic checkpoints read and restore the group's count.
                whole.add_group(group, options, group.setdefault("step", 0))
        whole.run()
        return loss


def fused_adam(module: ModuleType) -> None:
    """Makes FusedAdam.step one native call, which counts steps for each parameter as torch does.

    Stock counts them only on a group's last parameter.
    """
    _fused_step(module, Rule.ADAM, lambda self, group: _adam_options(group, self.adam_w_mode))


def fused_lion(module: ModuleType) -> None:
    """Makes FusedLion.step one native call, which counts steps for each parameter."""
    _fused_step(module, Rule.LION, lambda self, group: _lion_options(group))


def _by_group(name: str, tensors: Any, groups: list[Group]) -> Iterable[Iterable[Any]]:
    """Returns an argument of FusedLamb.step as one list of tensors for each parameter group.

    The caller may pass a flat list if there is only one group.
    """
    if tensors is None:
        return repeat(repeat(None))
    is_nested = not isinstance(tensors, GeneratorType) and isinstance(tensors[0], list)
    lists = list(tensors) if is_nested else [list(tensors)]
    given, needed = list(map(len, lists)), [len(group["params"]) for group in groups]
    if given != needed:
        raise ValueError(f"{name} has lists of {given} tensors, but the groups have {needed}")
    return lists


def _lamb_options(self: Any, group: Group, scale: float, grad_norm: float | None) -> Options:
    if group["max_grad_norm"] > 0:
        if grad_norm is None:
            raise ValueError("max_grad_norm is set, so step() needs grad_norms")
        scale *= max(1.0, (float(grad_norm) / scale + 1e-6) / group["max_grad_norm"])
    beta1, beta2 = group["betas"]
    return lamb_op.options(
        group["lr"], beta1, beta2, group["max_coeff"], group["min_coeff"], group["eps"],
        scale * sign(group), self.eps_mode, group["bias_correction"], group["weight_decay"],
    )  # fmt: skip


def fused_lamb(module: ModuleType) -> None:
    """Makes FusedLamb.step one native call.

    A group's single gradient norm applies to all its parameters. Stock applies it only to the
    first.
    """

    @_replace_step(module)
    def _(
        original: Function,
        self: Any,
        closure: Closure = None,
        grads: Any = None,
        output_params: Any = None,
        scale: float = 1.0,
        grad_norms: Any = None,
    ) -> Any:
        loss = _loss(closure)
        groups, whole = self.param_groups, WholeStep(self, Rule.LAMB)
        if grad_norms is not None and len(grad_norms) != len(groups):
            raise ValueError(f"grad_norms has {len(grad_norms)} items for {len(groups)} groups")
        for group, group_grads, copies, norms in zip(
            groups,
            _by_group("grads", grads, groups),
            _by_group("output_params", output_params, groups),
            repeat(None) if grad_norms is None else grad_norms,
        ):
            if not isinstance(norms, list):
                norms = [norms] * len(group["params"])
            if len(norms) != len(group["params"]):
                raise ValueError("grad_norms must have one norm for a group, or one per parameter")
            for param, given, copy, norm in zip(group["params"], group_grads, copies, norms):
                if (grad := param.grad if given is None else given) is not None:
                    whole.add(
                        _lamb_options(self, group, float(scale), norm), [param], [grad], [copy]
                    )
        with deferred():
            self.lamb_coeffs[:] = whole.run()
        return loss
