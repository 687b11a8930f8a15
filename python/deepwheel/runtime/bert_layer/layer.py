"""The forward and backward passes of one BERT layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..native.abi import Function
from ..native.backward import backward_rows
from ..native.matmul import by_torch
from ..native.rowwise import NO_DROPOUT, Dropout, Term, map_rows
from ..native.tensors import check_beside, check_if_dense, check_shape
from . import attention, seeds
from .attention import Kept
from .settings import Settings, Weights, checked_mask, checked_weights


@dataclass(frozen=True)
class Pass:
    """The settings and dropout seeds of one forward pass, which its backward pass reuses."""

    settings: Settings
    of_attention: Dropout = NO_DROPOUT
    after_attention: Dropout = NO_DROPOUT
    after_mlp: Dropout = NO_DROPOUT

    @classmethod
    def begin(cls, settings: Settings, is_training: bool) -> Pass:
        ratios = (settings.attention_dropout, settings.hidden_dropout, settings.hidden_dropout)
        if not is_training or max(ratios) <= 0:
            return cls(settings)
        seed = seeds.next_seed(settings.seed)
        # The kernel reads 32 bits of a seed, so shifting gives each dropout its own.
        return cls(settings, *(Dropout(max(r, 0), seed >> 15 * i) for i, r in enumerate(ratios)))

    def norm(self, x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return map_rows(
            [Term("the input", x)],
            Function.LAYER_NORM,
            gain=[Term("a norm's weight", gain)],
            shift=[Term("a norm's bias", shift)],
            eps=self.settings.eps,
        )

    def through_norm(
        self, gradient: Tensor, x: Tensor, gain: Tensor, carried: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Backpropagates through a layer norm. Returns the gradients of x, the shift and the gain.

        `carried` is added to the gradient of x.
        """
        eps = self.settings.eps
        return backward_rows(gradient, Function.LAYER_NORM, x, gain=gain, carried=carried, eps=eps)


def _gelu(x: Tensor, bias: Tensor, out: Tensor | None = None) -> Tensor:
    return map_rows([Term("the input", x), Term("inter_b", bias)], Function.GELU_TANH, out=out)


def _add_residual(change: Tensor, bias: Tensor, residual: Tensor, dropout: Dropout) -> Tensor:
    """Computes dropout(change + bias) + residual, in place in `change`."""
    terms = [Term("the input", change), Term("a bias", bias)]
    return map_rows(terms, shift=[Term("the residual", residual)], dropout=dropout, out=change)


def _weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    return by_torch(gradient.flatten(0, 1).t(), x.flatten(0, 1))


def _without_autocast(x: Tensor) -> Any:
    """Turns autocast off. The kernels need one dtype, and autocast would change it between them."""
    return torch.autocast(x.device.type, enabled=False)


@torch.no_grad()
def forward(
    step: Pass, x: Tensor, mask: Tensor | None, weights: Weights, will_go_back: bool
) -> tuple[Tensor, Kept]:
    """Returns the layer's output and, if `will_go_back`, the tensors that backward needs."""
    settings = step.settings
    w = checked_weights(weights, x, settings.heads)
    mask, x = checked_mask(mask, x, settings.heads), x.contiguous()
    is_pre = settings.is_pre_norm
    with _without_autocast(x):
        to_attention = step.norm(x, w.norm_w, w.norm_b) if is_pre else x
        qkv = (by_torch(to_attention, w.attn_qkvw.t()), w.attn_qkvb, mask, settings.heads)
        if will_go_back or step.of_attention.ratio:
            keeps_less = settings.redoes_attention_dropout
            context, kept = attention.forward(*qkv, step.of_attention, keeps_less)
        else:
            context, kept = attention.without_gradient(*qkv), {}
        del qkv
        middle = _add_residual(by_torch(context, w.attn_ow.t()), w.attn_ob, x, step.after_attention)
        to_mlp = step.norm(middle, w.attn_nw, w.attn_nb)
        inner = by_torch(to_mlp, w.inter_w.t())
        activated = _gelu(inner, w.inter_b, out=None if will_go_back else inner)
        residual = middle if is_pre else to_mlp
        last = _add_residual(
            by_torch(activated, w.output_w.t()), w.output_b, residual, step.after_mlp
        )
        output = last if is_pre else step.norm(last, w.norm_w, w.norm_b)
    if not will_go_back:
        return output, {}
    kept.update(x=x, context=context, middle=middle, inner=inner)
    if not is_pre:
        kept.update(last=last, to_attention=x)
    if not settings.redoes_norms:
        kept.update(to_attention=to_attention, to_mlp=to_mlp)
    if not settings.redoes_gelu:
        kept.update(activated=activated)
    return output, kept


@torch.no_grad()
def backward(
    step: Pass, gradient: Tensor, kept: Kept, weights: Weights, mask_shape: torch.Size | None = None
) -> tuple[Tensor, Tensor | None, Weights]:
    """Returns the gradients of the input, mask and weights. It modifies none of its arguments."""
    x, middle, is_pre, of = kept["x"], kept["middle"], step.settings.is_pre_norm, {}
    w = checked_weights(weights, x, step.settings.heads)
    check_beside("the gradient", gradient, x)
    check_if_dense("a tensor that was saved for backward", kept.values())
    check_shape("the gradient", gradient, *x.shape)
    check_shape("inter_b", w.inter_b, kept["inner"].shape[-1])
    with _without_autocast(x):
        stream = gradient.to(x.dtype).contiguous()  # the gradient along the residual path
        if not is_pre:
            stream, of["norm_b"], of["norm_w"] = step.through_norm(stream, kept["last"], w.norm_w)

        branch, of["output_b"] = backward_rows(stream, dropout=step.after_mlp)
        activated = kept["activated"] if "activated" in kept else _gelu(kept["inner"], w.inter_b)
        of["output_w"] = _weight_gradient(branch, activated)
        del activated
        branch, of["inter_b"] = backward_rows(
            by_torch(branch, w.output_w),
            Function.GELU_TANH,
            kept["inner"],
            bias=w.inter_b,
            in_place=True,
        )
        to_mlp = kept["to_mlp"] if "to_mlp" in kept else step.norm(middle, w.attn_nw, w.attn_nb)
        of["inter_w"] = _weight_gradient(branch, to_mlp)
        branch = by_torch(branch, w.inter_w)
        stream, of["attn_nb"], of["attn_nw"] = (
            step.through_norm(branch, middle, w.attn_nw, carried=stream)
            if is_pre
            else step.through_norm(branch.add_(stream), middle, w.attn_nw)
        )

        branch, of["attn_ob"] = backward_rows(stream, dropout=step.after_attention)
        of["attn_ow"] = _weight_gradient(branch, kept["context"])
        branch, of_mask = attention.backward(
            by_torch(branch, w.attn_ow), kept, step.of_attention, mask_shape
        )
        of["attn_qkvb"] = branch.sum((0, 1))
        first = kept["to_attention"] if "to_attention" in kept else step.norm(x, w.norm_w, w.norm_b)
        of["attn_qkvw"] = _weight_gradient(branch, first)
        branch = by_torch(branch, w.attn_qkvw)
        if is_pre:
            stream, of["norm_b"], of["norm_w"] = step.through_norm(branch, x, w.norm_w, stream)
        else:
            stream = branch.add_(stream)
    return stream, of_mask, Weights(**of)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, step: Pass, x: Tensor, mask: Tensor | None, *given: Tensor) -> Tensor:
        output, kept = forward(step, x, mask, Weights(*given), will_go_back=True)
        context.step, context.names = step, list(kept)
        context.mask_shape = mask.shape if mask is not None and mask.requires_grad else None
        context.save_for_backward(*kept.values(), *given)
        return output.detach()  # Autograd would forbid in-place changes to a view.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = context.saved_tensors, len(context.names)
        kept, weights = dict(zip(context.names, saved)), Weights(*saved[count:])
        of_x, of_mask, of_weights = backward(
            context.step, gradient, kept, weights, context.mask_shape
        )
        return None, of_x, of_mask, *of_weights


def run(step: Pass, x: Tensor, mask: Tensor | None, weights: Weights) -> Tensor:
    """Runs the layer, and records it for autograd if any input requires a gradient."""
    given = (x, mask, *weights)
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in given):
        checked_weights(weights, x, step.settings.heads)
        output: Tensor = _Layer.apply(step, x, checked_mask(mask, x, step.settings.heads), *weights)
        return output
    return forward(step, x, mask, weights, will_go_back=False)[0]
