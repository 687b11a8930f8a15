"""Keeps parameter groups with nothing to train away from ZeRO, but in the user's optimizer.

DeepSpeed deletes an empty group, which breaks a scheduler that counts on it. A group of frozen
parameters stops ZeRO-1 and 2, and makes ZeRO-3 use each later group's settings for the wrong one.
"""

from __future__ import annotations

from typing import Any

from ..hook import is_release
from ..patching import Function, overridden, wrap

Group = dict[str, Any]


def _view_without(optimizer: Any, hidden: dict[int, Group]) -> Any:
    """Returns a second object for the same optimizer, in which the groups at some indexes are gone.

    The two share one `__dict__`, so they have the same state and the same dict for each group.
    """
    count = len(optimizer.param_groups) - len(hidden)

    def get(view: Any) -> list[Group]:
        groups = vars(view)["param_groups"]
        return [each for each in groups if not any(each is other for other in hidden.values())]

    def put_back(groups: list[Group]) -> list[Group]:
        for index, group in hidden.items():
            groups.insert(index, group)
        return groups

    def put(view: Any, groups: list[Group]) -> None:
        is_all = len(groups) >= count  # ZeRO sets fewer for a moment, to step one at a time.
        vars(view)["param_groups"] = put_back(list(groups)) if is_all else groups

    def load_state_dict(view: Any, saved: dict[str, Any]) -> None:
        groups = saved["param_groups"]
        if len(groups) > count:  # Stock ZeRO-3 saves a frozen group, as an empty one.
            groups = [each for each in groups if each["params"]]
        optimizer.param_groups = get(view)
        try:
            optimizer.load_state_dict({**saved, "param_groups": groups})
        finally:
            put_back(optimizer.param_groups)  # In place, since a hook may have kept the list.

    members = {
        "param_groups": property(get, put),
        "load_state_dict": load_state_dict,
        "add_param_group": lambda view, group: optimizer.add_param_group(group),
        "__del__": lambda view: None,
    }
    view: Any = object.__new__(type(type(optimizer).__name__, (type(optimizer),), members))
    view.__dict__ = vars(optimizer)
    return view


def hide_untrained(module: Any) -> None:
    """Hides empty and frozen groups from DeepSpeed's optimizer wrappers."""
    # The others have kept frozen parameters, and so their checkpoints have those groups.
    leave_out_frozen = (module.ZERO_OPTIMIZATION, module.BFLOAT16)
    all_leave_out_frozen = is_release(">=0.19.2")

    @wrap(module.DeepSpeedEngine, "_configure_optimizer")
    def _(original: Function, engine: Any, given: Any, *args: Any, **kwargs: Any) -> None:
        groups, choose_wrapper = (
            list(getattr(given, "param_groups", ())),
            engine._do_optimizer_sanity_check,
        )

        def drop_frozen(optimizer: Any) -> Any:
            groups[:] = groups or optimizer.param_groups
            wrapper = choose_wrapper(optimizer)
            if wrapper and (all_leave_out_frozen or wrapper in leave_out_frozen):
                optimizer.param_groups[:] = [
                    group
                    for group in optimizer.param_groups
                    if any(each.requires_grad for each in group["params"])
                ]
            if not optimizer.param_groups:
                raise ValueError(
                    "The optimizer has no parameter to train. Give it at least one for which "
                    "requires_grad is True."
                )
            return wrapper

        with overridden(engine, _do_optimizer_sanity_check=drop_frozen):
            original(engine, given, *args, **kwargs)
        optimizer = engine.basic_optimizer
        kept = set(map(id, optimizer.param_groups))
        hidden = {index: each for index, each in enumerate(groups) if id(each) not in kept}
        if not hidden or len(groups) - len(hidden) != len(kept):
            return
        optimizer.param_groups[:] = groups
        engine.basic_optimizer = view = _view_without(optimizer, hidden)
        if engine.optimizer is optimizer:
            engine.optimizer = view
        else:
            engine.optimizer.optimizer = view
