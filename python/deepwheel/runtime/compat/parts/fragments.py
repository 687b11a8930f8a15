"""Makes `safe_get_full_*` and `safe_set_full_*` reach the values that the optimizer uses."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import torch

from ..optimizers.windows import is_packed, note_owners
from ..patching import Function, swapped, wrap


def follow_round_robin(module: Any) -> None:
    """Maps parameters to their master weights in the order in which those are stored."""

    @wrap(module.DeepSpeedZeroOptimizer, "_link_all_hp_params")
    def link(original: Function, self: Any) -> None:
        with swapped(self, "bit16_groups", self.round_robin_bit16_groups):
            original(self)


def follow_optimizer_state(module: Any) -> None:
    """Looks a moment up when it is asked for, since loading a checkpoint replaces its tensor."""

    def access(original: Function, parameter: Any, *args: Any, **kwargs: Any) -> Any:
        mapping = parameter._hp_mapping
        if hasattr(mapping, "owner") and (owner := mapping.owner()) is not None:
            flat = owner.optimizer.param_groups[mapping.param_group_index]["params"][0]
            place = mapping.hp_fragment_address
            mapping.hp_fragment = flat.detach().narrow(0, place.start, place.numel)
            if not is_packed(state := owner.optimizer.state.get(flat, {}), "exp_avg"):
                mapping.optim_fragment = {
                    key: value.narrow(0, place.start, place.numel)
                    for key, value in state.items()
                    if torch.is_tensor(value) and value.shape == flat.shape
                }
        return original(parameter, *args, **kwargs)

    if module.__name__.endswith(".tensor_fragment"):
        wrap(module, "get_full_hp_param")(access)
        wrap(module, "set_full_hp_param")(access)
    else:
        note_owners(module)


def use_accumulated_gradients(module: Any) -> None:
    """Under `BF16_Optimizer`, reads and writes the accumulated gradient, which `step()` uses."""

    @wrap(module, "safe_get_full_grad")
    def get(original: Function, param: Any) -> Any:
        total = getattr(param, "_hp_grad", None)
        return (
            original(param) if total is None else total.view_as(param).to(torch.float32, copy=True)
        )

    if not hasattr(module, "safe_set_full_grad"):
        return

    @wrap(module, "safe_set_full_grad")
    def put(original: Function, param: Any, value: torch.Tensor) -> None:
        if (total := getattr(param, "_hp_grad", None)) is None:
            original(param, value)
        else:
            total.copy_(value.detach().reshape_as(total))


def _own_share(parameter: Any, value: torch.Tensor) -> torch.Tensor:
    if value.numel() != parameter.ds_numel:
        raise ValueError(
            f"The value has {value.numel()} elements, but the parameter has {parameter.ds_numel}."
        )
    size = parameter.partition_numel()
    start = size * torch.distributed.get_rank(parameter.ds_process_group)
    share = value.detach().flatten()[start : start + size]
    return torch.nn.functional.pad(share, (0, size - share.numel()))


def set_uneven_shares(module: Any) -> None:
    """Under ZeRO-3, sets a tensor whose size is not a multiple of the number of ranks."""
    optimizer = module.DeepSpeedZeroOptimizer_Stage3
    options = inspect.signature(optimizer._get_fp32_opt_state_partition).parameters
    held = {"release_swap_buffers": False} if "release_swap_buffers" in options else {}

    def is_padded(parameter: Any) -> bool:
        ranks = torch.distributed.get_world_size(parameter.ds_process_group)
        return bool(parameter.requires_grad and parameter.ds_numel % ranks)

    @wrap(optimizer, "set_full_hp_param")
    def state(
        original: Function, self: Any, value: Any, param: Any, optim_state_key: Any = None
    ) -> None:
        if not is_padded(param):
            original(self, value, param, optim_state_key)
            return
        share = _own_share(param, value)
        target, group = self._get_fp32_opt_state_partition(
            param, optim_state_key=optim_state_key, **held
        )
        target.data.copy_(share)
        if self._swappable_optimizer_subgroup(group):
            self._optimizer_states_and_gradient_swap_out(group)

    if not hasattr(optimizer, "set_fp32_grad_for_param"):
        return

    @wrap(optimizer, "set_fp32_grad_for_param")
    def gradient(original: Function, self: Any, value: Any, param: Any) -> None:
        if is_padded(param):
            self.set_local_grad_for_param(_own_share(param, value), param)
        else:
            original(self, value, param)


def renew_offloaded_norms(module: Any) -> None:
    """Under offload, clips by the gradient that was set. The norms are taken in `backward()`."""
    if hasattr(module, "DeepSpeedZeroOptimizer_Stage3"):

        def set_share(original: Function, self: Any, value: Any, param: Any) -> None:
            original(self, value, param)
            if self.offload_optimizer and param.requires_grad:
                is_whole = original.__name__ == "set_fp32_grad_for_param"
                share = _own_share(param, value) if is_whole else value
                self.norm_for_param_grads[self.get_param_id(param)] = share.double().norm()

        wrap(module.DeepSpeedZeroOptimizer_Stage3, "set_fp32_grad_for_param")(set_share)
        wrap(module.DeepSpeedZeroOptimizer_Stage3, "set_local_grad_for_param")(set_share)
        return

    @wrap(module.DeepSpeedZeroOptimizer, "_link_all_hp_params")
    def link(original: Function, self: Any) -> None:
        original(self)
        for group in self.params_in_partition if self.cpu_offload else ():
            for parameter in group:
                _renew_norm_when_set(weakref.proxy(self), parameter)


def _renew_norm_when_set(optimizer: Any, parameter: Any) -> None:
    @wrap(parameter, "set_full_hp_grad")
    def put(original: Function, value: torch.Tensor) -> None:
        original(value)
        key = optimizer.get_param_id(parameter)
        _, start, _, size = optimizer.grad_position[key]
        optimizer.norm_for_param_grads[key] = value.flatten()[start : start + size].double().norm()


def reach_the_disk(module: Any) -> None:
    """Reads and writes master weights and moments that are on NVMe."""
    kind = module.DeepSpeedZeroOptimizer_Stage3

    def swap(original: Function, self: Any, group: int, timer_names: Any = None) -> None:
        if timer_names is not None:  # as in a step
            original(self, group, timer_names)
            return
        info = self.optimizer_swapper._get_param_swap_info(self.fp32_partitioned_groups_flat[group])
        waiting = dict(info.unswapped_gradients)  # A swap uses these up, but the step needs them.
        with swapped(self, "next_swappable_fp32_partitioned_groups", {group: None}):
            original(self, group, set())
        info.unswapped_gradients.update(waiting)

    wrap(kind, "_optimizer_states_and_gradient_swap_in")(swap)
    wrap(kind, "_optimizer_states_and_gradient_swap_out")(swap)
    if not hasattr(kind, "get_local_fp32_param"):
        return

    @wrap(kind, "get_local_fp32_param")
    def get(original: Function, self: Any, param: Any, optim_state_key: Any = None) -> Any:
        share = original(self, param, optim_state_key)
        if share is None:
            return None
        group = self.grad_position[self.get_param_id(param)][0]
        if self._swappable_optimizer_subgroup(group):
            share = share.clone()  # It lies in a buffer, which DeepSpeed never gives back.
            self._optimizer_states_and_gradient_swap_out(group)
        return share
