"""Gives DeepSpeed's optimizers the settings `stochastic_rounding` and `state_bits`.

They belong to the optimizer and not to its groups, so that loading a checkpoint leaves them alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...native.abi import STOCHASTIC, Rule
from ...native.optimizers import moments
from ...native.optimizers.batch import Options
from ...native.optimizers.moments import BLOCKS
from ..patching import Function, add_keywords, optimizer_class, wrap
from . import windows

Group = dict[str, Any]
State = dict[str, Any]

SEED = "deepwheel_seed"  # in each group that has rounded stochastically, and so in checkpoints
_FLOATS = Rule.ADAM.moments


def has_blocks(optimizer: object) -> bool:
    return getattr(optimizer, "state_bits", None) == 8


def state_keys(optimizer: object, rule: Rule) -> Sequence[str]:
    return (BLOCKS,) if has_blocks(optimizer) else rule.moments


def state_dtype(optimizer: object, param: Tensor) -> torch.dtype:
    return torch.float32 if getattr(optimizer, "fp32_optimizer_states", False) else param.dtype


def _packed(state: State) -> Tensor:
    return moments.pack(state[_FLOATS[0]], state[_FLOATS[1]])


def _is_stochastic(optimizer: Any) -> bool:
    if (given := getattr(optimizer, "stochastic_rounding", False)) is not None:
        return bool(given)
    return not getattr(optimizer, "fp32_optimizer_states", True) or has_blocks(optimizer)


def _first_seed(optimizer: Any) -> int:
    # Ranks that step copies of one weight must round it alike, and scripts often seed each apart.
    is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    if is_shared and torch.distributed.get_world_size() > 1:
        return 0
    seed: int = optimizer._deepwheel_torch_seed
    return (seed ^ seed >> 32) % 2**32


def prepare(optimizer: Any, group: Group, options: Options) -> Options:
    """Returns a group's options with its rounding, and converts state that a loader has put in."""
    for name in group.keys() & {"state_bits", "stochastic_rounding"}:
        raise ValueError(
            f"{name} is set in a parameter group, but holds for the whole optimizer. Pass it to "
            "the constructor, or put it in the optimizer's params in the config."
        )
    if getattr(optimizer, "state_bits", None) == 32 and any(
        state_dtype(optimizer, each) != torch.float32 for each in group["params"]
    ):
        raise ValueError(
            "state_bits is 32, but this optimizer keeps its moments in each parameter's type. "
            "Leave state_bits out, or use DeepSpeedCPUAdam with fp32_optimizer_states=True."
        )
    is_stochastic = _is_stochastic(optimizer)
    if has_blocks(optimizer):
        for param in group["params"]:
            if _FLOATS[0] in (state := optimizer.state.get(param, {})) and param.numel():
                state[BLOCKS] = _packed(state).to(param.device)
                del state[_FLOATS[0]], state[_FLOATS[1]]
    elif not is_stochastic:
        return options
    if getattr(optimizer, "_deepwheel_must_round", False) and any(
        each.dtype == torch.float16 for each in group["params"]
    ):
        raise ValueError(
            "stochastic_rounding is for bfloat16, but a parameter is float16. Train in bfloat16, "
            "or leave that setting out."
        )
    flags = options.flags | (STOCHASTIC if is_stochastic else 0)
    return options._replace(flags=flags, seed=group.setdefault(SEED, _first_seed(optimizer)))


def refuse_stock_loop(optimizer: Any) -> None:
    if has_blocks(optimizer) or getattr(optimizer, "_deepwheel_must_round", False):
        name = "state_bits=8" if has_blocks(optimizer) else "stochastic_rounding=True"
        raise ValueError(f"{name} works only in a plain step(). Call that, or leave it out.")


def _converted(optimizer: Any, param: Tensor, saved: State) -> State:
    """Returns the moments of a saved state in the optimizer's form. One of the two is blocks."""
    key = _FLOATS[0] if _FLOATS[0] in saved else BLOCKS  # Beside blocks, floats are the newer.
    if key not in saved or (hasattr(param, "ds_id") and not (param.numel() and saved[key].numel())):
        return {}  # ZeRO-3 has it on disk, or had, and restores it from there.
    if key != BLOCKS:
        return {BLOCKS: _packed(saved).to(param.device)}
    if has_blocks(optimizer):
        moments.check_blocks(saved[BLOCKS], param.numel())
        return {BLOCKS: saved[BLOCKS].to(param.device, copy=True)}
    floats, dtype = moments.unpack(saved[BLOCKS], param.numel()), state_dtype(optimizer, param)
    return {
        key: torch.empty_like(param.data, dtype=dtype).copy_(each.view(param.shape))
        for key, each in zip(_FLOATS, floats)
    }


def _load_either_form(original: Function, optimizer: Any, state_dict: State) -> None:
    """Keeps blocks from torch's loader, which would cast them to the parameter's type."""
    states, ours = dict(state_dict["state"]), {}
    for saved_group, group in zip(state_dict["param_groups"], optimizer.param_groups):
        for index, param in zip(saved_group["params"], group["params"]):
            saved = states.get(index, {})
            if windows.is_packed(saved, _FLOATS[0]) or (saved and has_blocks(optimizer)):
                ours[param] = _converted(optimizer, param, saved)
                states[index] = {k: v for k, v in saved.items() if k not in (BLOCKS, *_FLOATS)}
            elif BLOCKS in saved:
                states[index] = {k: v for k, v in saved.items() if k != BLOCKS}
    original(optimizer, {**state_dict, "state": states})
    for param, converted in ours.items():
        optimizer.state[param].update(converted)


def _take_settings(kind: Any, offers_bits: bool) -> None:
    @wrap(kind, "__init__")
    def _(
        original: Function, self: Any, *args: Any, stochastic_rounding: object = None, **kwargs: Any
    ) -> None:
        bits = kwargs.pop("state_bits", None) if offers_bits else None
        original(self, *args, **kwargs)
        if not isinstance(stochastic_rounding, (bool, type(None))):
            raise TypeError(
                f"stochastic_rounding is {stochastic_rounding!r}, but must be True or False"
            )
        if bits not in (None, 8, 32):
            raise ValueError(f"state_bits is {bits!r}, but must be 8 or 32")
        self.state_bits, self.stochastic_rounding = bits, stochastic_rounding
        self._deepwheel_must_round = bool(stochastic_rounding)
        self._deepwheel_torch_seed = torch.initial_seed()

    add_keywords(kind.__init__, stochastic_rounding=(bool, None))
    if offers_bits:
        add_keywords(kind.__init__, state_bits=(int, None))
        wrap(kind, "load_state_dict")(_load_either_form)


def _round_where_zero_would_drop_steps(engine_class: Any) -> None:
    @wrap(engine_class, "_configure_optimizer")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        basic = engine.basic_optimizer
        wants_bf16 = getattr(engine.optimizer, "bf16_optimizer_states", False)
        if wants_bf16 and hasattr(basic, "fp32_optimizer_states"):
            basic.fp32_optimizer_states = False  # The first releases with that setting forget to.
        if engine.optimizer is basic or getattr(basic, "stochastic_rounding", False) is not None:
            return
        masters = vars(engine.optimizer).get("fp32_partitioned_groups_flat") or [
            each for group in basic.param_groups for each in group["params"]
        ]
        if any(each.dtype == torch.bfloat16 for each in masters):
            basic.stochastic_rounding = True


def add_settings(module: ModuleType) -> None:
    """Adds the settings to an optimizer's constructor, and so to the params in a config."""
    if hasattr(module, "DeepSpeedEngine"):
        _round_where_zero_would_drop_steps(module.DeepSpeedEngine)
    else:
        kind = optimizer_class(module)
        _take_settings(kind, offers_bits=kind.__name__.endswith("Adam"))
