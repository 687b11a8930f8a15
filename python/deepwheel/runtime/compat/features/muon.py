"""Runs Muon inside the optimizer's step, on the gradient that any optimizer would get.

Stock orthogonalizes while it reduces gradients, and so before it unscales and clips them. Where
that path is not taken, the step is plain SGD.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..patching import Function, replace, swapped, wrap
from ..training.pieces import KEEP_WHOLE, Piece, accelerator_device, pieces_by_master, whole_piece

_MOMENTUM = "momentum_buffer"
_NEVER = property(lambda self: False, lambda self, value: None)


@functools.cache
def _options_of(function: Function) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _orthogonalized(matrix: Tensor, piece: Piece, group: dict[str, Any]) -> Tensor:
    """Runs the release's Newton-Schulz iteration, with its rules for heads, experts and filters."""
    from deepspeed.runtime.zero.muon.original_muon import muon_update

    wanted = {
        "ns_method": group.get("ns_method", "gram"),
        "is_expert_group": getattr(piece.parameter, "is_expert_group", False),
        "num_heads": getattr(piece.parameter, "muon_num_heads", None),
    }
    options = {name: wanted[name] for name in wanted.keys() & _options_of(muon_update)}
    # Some releases cast to float16 first, which would flush a small gradient to zero.
    unit = matrix.float() / (matrix.float().norm() + 1e-30)
    update: Tensor = muon_update(unit, torch.zeros_like(unit), beta=0.0, **options)
    return update.reshape(matrix.shape).to(matrix.dtype).contiguous()


def _orthogonalize(flat: Tensor, pieces: Sequence[Piece], group: dict[str, Any]) -> None:
    """Orthogonalizes each matrix in `flat`. The ranks share the work on those that are split."""
    from deepspeed import comm

    for piece in pieces:
        if piece.length and not piece.is_split:
            matrix = piece.of(flat).view(piece.shape).to(accelerator_device())
            piece.of(flat).copy_(_orthogonalized(matrix, piece, group).view(-1))
    if not (split := [piece for piece in pieces if piece.is_split]):
        return
    ranks = split[0].ranks
    rank, count = comm.get_rank(ranks), comm.get_world_size(ranks)
    for first in range(0, len(split), count):
        batch = split[first : first + count]
        matrices = [piece.gathered(flat) for piece in batch]
        if rank < len(batch):
            matrices[rank] = _orthogonalized(matrices[rank], batch[rank], group)
        for owner, (piece, matrix) in enumerate(zip(batch, matrices)):
            source = owner if ranks is None else comm.get_global_rank(ranks, owner)
            comm.broadcast(matrix, source, group=ranks)
            piece.of(flat).copy_(piece.within(matrix))


def _step(optimizer: Any, weights: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
    pieces = optimizer.pieces.get(weights) or [whole_piece(weights)]
    if vectors := [piece.shape for piece in pieces if len(piece.shape) < 2]:
        raise ValueError(
            f"Muon updates matrices, but one of its parameters has the shape {tuple(vectors[0])}. "
            "Put that parameter in a group with use_muon=False."
        )
    state, beta = optimizer.state[weights], group["momentum"]
    if _MOMENTUM not in state:
        state[_MOMENTUM] = torch.zeros_like(weights)
    state[KEEP_WHOLE] = True
    momentum = state[_MOMENTUM].lerp_(gradient, 1 - beta)
    update = gradient.lerp(momentum, beta).contiguous()
    _orthogonalize(update, pieces, group)
    weights.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"])


def _adopt_stock_momentum(optimizer: Any, weights: Tensor) -> None:
    """Converts the momentum of a stock checkpoint.

    Stages 1 and 2 kept it for the whole of each matrix that a rank has a part of. In float16 it
    carries past loss scales, so it starts again, which Muon takes well: it ignores magnitude.
    """
    state, pieces = optimizer.state[weights], optimizer.pieces.get(weights, ())
    state[KEEP_WHOLE] = True
    if not pieces or not state[_MOMENTUM].numel():
        return
    saved, held = state[_MOMENTUM], [piece for piece in pieces if piece.length]
    sizes = [piece.shape.numel() for piece in held]
    if pieces[0].parameter.dtype == torch.float16:
        state[_MOMENTUM] = saved.new_zeros(weights.shape if weights.numel() else saved.shape)
    elif optimizer.stock_kept_whole_matrices and saved.numel() == sum(sizes):
        state[_MOMENTUM] = torch.zeros_like(weights)
        for piece, whole in zip(held, saved.split(sizes)):
            piece.of(state[_MOMENTUM]).copy_(piece.within(whole))


def replace_optimizer(module: Any) -> None:
    """Replaces MuonWithAuxAdam with a subclass that orthogonalizes in step()."""
    stock: Any = module.MuonWithAuxAdam

    # Stages 1 and 2 orthogonalize for any optimizer with "muon" in its class's __name__.
    class OrthogonalWithAuxAdam(stock):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.pieces: dict[Tensor, list[Piece]] = {}
            self.stock_kept_whole_matrices = False

        @torch.no_grad()
        def step(self, closure: Function | None = None) -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            for group in self.param_groups:
                for weights in group["params"] if group["use_muon"] else ():
                    if weights.grad is not None:
                        _step(self, weights, weights.grad, group)
            others = [group for group in self.param_groups if not group["use_muon"]]
            if others:
                with swapped(self, "param_groups", others):
                    super().step()
            return loss

        def load_state_dict(self, state_dict: dict[str, Any]) -> None:
            super().load_state_dict(state_dict)
            for weights, state in self.state.items():
                if _MOMENTUM in state and KEEP_WHOLE not in state:
                    _adopt_stock_momentum(self, weights)

    OrthogonalWithAuxAdam.__module__ = module.__name__
    OrthogonalWithAuxAdam.__qualname__ = stock.__qualname__
    replace(module, MuonWithAuxAdam=OrthogonalWithAuxAdam)


def _keep_momentum_in_memory(zero: Any, optimizer: Any) -> None:
    buffers = zero.muon_momentum_buffer_partitioned_groups_flat = {}
    for index, master in enumerate(zero.fp32_partitioned_groups_flat):
        group = optimizer.param_groups[zero.sub_group_to_group_id[index]]
        if group["use_muon"] and zero._swappable_optimizer_subgroup(index):
            buffer: Any = master.new_zeros(zero.fp16_partitioned_groups_flat_numel[index])
            buffer.swappable, buffer.ds_id = False, master.ds_id
            optimizer.state[master].update({_MOMENTUM: buffer, KEEP_WHOLE: True})
            buffers[index] = buffer

    @wrap(zero.optimizer_swapper, "_get_state_tensors")
    def _(original: Function, *args: Any, **kwargs: Any) -> list[Tensor]:
        return [each for each in original(*args, **kwargs) if getattr(each, "swappable", True)]


def _hand_over_pieces(module: Any) -> None:
    if hasattr(module.DeepSpeedEngine, "_check_muon_can_reach_its_parameters"):
        module.DeepSpeedEngine._check_muon_can_reach_its_parameters = lambda *arguments: None

    @wrap(module.DeepSpeedEngine, "_configure_optimizer")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        optimizer, wrapper = engine.basic_optimizer, engine.optimizer
        if not hasattr(optimizer, "stock_kept_whole_matrices") or wrapper is optimizer:
            return
        optimizer.pieces = pieces_by_master(wrapper)
        optimizer.stock_kept_whole_matrices = vars(wrapper).get("cpu_offload") is False
        if vars(wrapper).get("save_muon_momentum_buffer_in_memory") and wrapper.swap_optimizer:
            _keep_momentum_in_memory(wrapper, optimizer)


def _iterate_in_float32_on_a_cpu(module: Any) -> None:
    """Most CPUs have no float16 matrix product, and torch's stand-in is very slow."""
    if hasattr(module, "get_accelerator") and module.get_accelerator().device_name() == "cpu":
        has_bf16 = module.get_accelerator().is_bf16_supported
        cpu = SimpleNamespace(is_fp16_supported=lambda: False, is_bf16_supported=has_bf16)
        module.get_accelerator = lambda: cpu


def step_in_the_optimizer(module: Any) -> None:
    """Installs our step, and turns off what each of DeepSpeed's wrappers does for Muon."""
    name = module.__name__.rpartition(".")[2]
    if name == "muon_optimizer":
        replace_optimizer(module)
    elif name == "original_muon":
        _iterate_in_float32_on_a_cpu(module)
    elif name == "engine":
        _hand_over_pieces(module)
    elif name == "stage3":
        module.DeepSpeedZeroOptimizer_Stage3.use_muon = _NEVER
    elif name == "bf16_optimizer":
        module.BF16_Optimizer._uses_muon = _NEVER
    else:
        if hasattr(module, "MuonWithAuxAdam"):
            module.MuonWithAuxAdam = type("NoOptimizer", (), {})
        module.DeepSpeedZeroOptimizer._apply_muon_updates_cpu_offload = lambda self: None


def _by_settings(items: Iterable[Any]) -> list[tuple[dict[str, Any], list[Tensor]]]:
    """Sorts parameters, or groups of them, into one list for each distinct set of settings."""
    found: list[tuple[dict[str, Any], list[Tensor]]] = []
    for item in items:
        settings = dict(item) if isinstance(item, dict) else {"params": item}
        given = settings.pop("params")
        settings.pop("use_muon", None)
        trained = [p for p in ([given] if isinstance(given, Tensor) else given) if p.requires_grad]
        if same := [parameters for others, parameters in found if others == settings]:
            same[0].extend(trained)
        elif trained:
            found.append((settings, trained))
    return found


def follow_groups(module: Any) -> None:
    """Makes the config's Muon follow parameter groups, muon_lr and adam_lr, and see zero.Init.

    It also lifts the refusal of stage 3, which our step does not need.
    """

    @wrap(module.DeepSpeedEngine, "_configure_basic_optimizer")
    def _(original: Function, engine: Any, model_parameters: Any) -> Any:
        if engine.optimizer_name() != module.MUON_OPTIMIZER:
            return original(engine, model_parameters)
        for name, each in engine.module.named_parameters():
            if len(getattr(each, "ds_shape", ())) > 1:
                each.use_muon = "embed" not in name.lower() and "lm_head" not in name.lower()
        rates, optimizer = engine.optimizer_params() or {}, None
        for settings, parameters in _by_settings(model_parameters) or [({}, [])]:
            with swapped(module.DeepSpeedEngine, "zero_optimization_stage", lambda self: 0):
                made = original(engine, parameters)
            for group in made.param_groups:
                group["lr"] = rates.get("muon_lr" if group["use_muon"] else "adam_lr", group["lr"])
                group.update(settings)
                if optimizer is not None:
                    optimizer.add_param_group(group)
            optimizer = optimizer or made
        return optimizer
