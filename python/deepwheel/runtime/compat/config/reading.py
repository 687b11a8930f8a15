"""Makes the copy of a config that DeepSpeed gets: one whose values have the types that it needs."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from . import ConfigError, schema
from .parsing import load
from .schema import Section
from .spelling import is_comment, meant_key
from .values import Kind, Setting, convert

Config = dict[str, Any]

# Only some programs use these, and zero.Init reads a config before Trainer has filled them in.
# So they are judged when they are used.
_USED_LATER = frozenset(
    {"gradient_clipping", "steps_per_print", "activation_checkpointing"}
    | {"optimizer.params", "scheduler.params"}
)
# The keys of these sections are names that the user chose.
_NAMED_BY_THE_USER = ("different_groups", "curriculum_metrics", "arg_mappings")
# The names that one setting has had. Each release reads one of them.
_RENAMED = ("seq_parallel_comm_data_type", "seq_parallel_communication_data_type")
# Many configs have other keys here, which DeepSpeed ignored until these sections became models.
_ONCE_OPEN = ("fp16", "bf16", "bfloat16")
_ANYTHING = Setting(Kind.UNKNOWN)
_LEFT_OUT = object()


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _is_off(values: Mapping[str, Any], section: Section) -> bool:
    switch = section.keys.get("enabled")
    if not isinstance(switch, Setting):
        return False
    if "enabled" not in values or _is_auto(values["enabled"]):
        return switch.default is False and not section.is_loose
    try:
        return not convert(values["enabled"], switch)
    except ValueError:
        return False


class _Reader:
    """Walks a config beside its schema. A value that is not in use is converted, never refused."""

    def __init__(self, source: str, unused: Collection[str] = ()) -> None:
        self._source, self._unused = source, unused

    def error(self, path: str, problem: str) -> ConfigError:
        return ConfigError(f"{self._source}: {path} {problem}")

    def section(self, values: Mapping[str, Any], about: Section, path: str, used: bool) -> Config:
        is_on, copy = used and not _is_off(values, about), {}
        are_params = path.endswith(".params")
        for key, value in values.items():
            place = f"{path}.{key}" if path else key
            in_use = (used if key == "enabled" else is_on) and place not in self._unused
            known = about.keys.get(key)
            if path.endswith(_NAMED_BY_THE_USER):
                known = about if isinstance(value, Mapping) else None
            elif known is None and isinstance(key, str):
                if is_comment(key):
                    if about.is_model or are_params:
                        continue  # It would be passed on as an argument.
                elif used or not are_params:  # Unused params may be for the app's own optimizer.
                    self._check_spelling(key, values, about, place)
                if about.is_model and path in _ONCE_OPEN:
                    continue
                known = _ANYTHING if about.is_loose else None
            if about.is_loose and known is not None and isinstance(value, Mapping):
                known = about
            if about.takes_auto and _is_auto(value):
                continue
            if isinstance(known, Section):
                meant_value = self._subsection(value, known, place, in_use)
            else:
                meant_value = value if known is None else self._value(value, known, place, in_use)
            if meant_value is not _LEFT_OUT:
                copy[key] = meant_value
        return copy

    def _check_spelling(
        self, key: str, values: Mapping[str, Any], about: Section, path: str
    ) -> None:
        if meant := meant_key(key, values, about):
            raise self.error(repr(path), f"is not a setting. Did you mean {meant!r}?")
        outer, _, inner = key.partition(".")
        section = about.keys.get(outer)
        if isinstance(section, Section) and inner.partition(".")[0] in section.keys:
            raise self.error(repr(path), f"is not a setting. Put {inner!r} inside {outer!r}.")

    def _subsection(self, value: object, about: Section, path: str, used: bool) -> object:
        if isinstance(value, Mapping):
            return self.section(value, about, path, used)
        switch = convert(value, _ANYTHING)
        if isinstance(switch, bool) and "enabled" in about.keys:
            return {"enabled": switch}
        if switch is None or switch is False:
            return _LEFT_OUT
        if switch is True and path == "zero_optimization":  # an old way to ask for stage 1
            return True
        if isinstance(value, (str, int, float, list)) and used:
            raise self.error(path, f"is {value!r}, but must be keys and values between {{ and }}.")
        return value

    def _value(self, value: object, about: Setting, path: str, used: bool) -> object:
        items = value if isinstance(value, (list, tuple)) else [value]
        takes_auto = _is_auto(about.default) or (about.kind is Kind.TEXT and not about.choices)
        if used and any(map(_is_auto, items)) and not takes_auto:
            raise self.error(
                path, 'is "auto", which only Trainer and accelerate fill in. Give it a value.'
            )
        try:
            return convert(value, about)
        except ValueError as error:
            if used:
                raise self.error(path, f"is {value!r}, {error}") from None
            return value


def _schema_for(values: Mapping[str, Any]) -> Section:
    keys = dict(schema.training().keys)
    for name in ("optimizer", "scheduler"):
        given, about = values.get(name), keys[name]
        if isinstance(given, Mapping) and isinstance(given.get("type"), str):
            assert isinstance(about, Section)
            params = schema.params_of(name, given["type"])
            keys[name] = replace(about, keys={**about.keys, "params": params})
    return Section(keys)


def _for_this_release(values: Mapping[str, Any]) -> Config:
    """Adapts the keys that releases, or the frameworks around them, disagree on."""
    keys, config = schema.training().keys, dict(values)
    for name, other in (_RENAMED, _RENAMED[::-1]):
        if name in keys and other in config:
            config.setdefault(name, config.pop(other))
    for name in ("communication_data_type", *_RENAMED):
        if isinstance(given := config.get(name), str):
            config[name] = schema.communication_types().get(given.lower(), given)
    if isinstance(about := keys.get("compile"), Section) and isinstance(
        config.get("compile"), dict
    ):
        # axolotl lists arguments of torch.compile here, which most releases leave to it.
        foreign = inspect.signature(torch.compile).parameters.keys() - about.keys.keys()
        config["compile"] = {k: v for k, v in config["compile"].items() if k not in foreign}
    zero = config.get("zero_optimization")
    if isinstance(zero, dict) and "aio" in zero and "aio" not in config:
        # The NVMe example in transformers' manual puts it here.
        config["zero_optimization"] = zero = dict(zero)
        config["aio"] = zero.pop("aio")
    return config


def _check_nvme(config: Config, reader: _Reader) -> bool:
    """Refuses an offload to disk that would not happen. Returns whether there is one."""
    zero = config.get("zero_optimization")
    if not isinstance(zero, dict):
        return False
    offloads = {name: zero.get(name) for name in ("offload_optimizer", "offload_param")}
    on_disk = {
        n: x for n, x in offloads.items() if isinstance(x, dict) and x.get("device") == "nvme"
    }
    for name, offload in on_disk.items():
        if (stage := zero.get("stage", 0)) != 3:
            raise reader.error(
                f"zero_optimization.{name}.device",
                f'is "nvme", but ZeRO stage {stage} does not offload to disk. '
                'Set stage to 3, or device to "cpu".',
            )
        if not offload.get("nvme_path"):
            raise reader.error(f"zero_optimization.{name}", 'needs a folder as its "nvme_path".')
    return bool(on_disk)


def _check_bf16_state(config: Config, about: Section, reader: _Reader) -> None:
    """Refuses the settings that an older release would ignore, and so take twice the memory."""
    for section in ("bf16", "bfloat16"):
        given, known = config.get(section), about.keys.get(section)
        if not isinstance(given, Mapping) or not isinstance(known, Section):
            continue
        for key in ("bf16_master_weights_and_grads", "bf16_optimizer_states"):
            is_set = str(given.get(key)).strip().lower() in ("true", "1")
            if is_set and key not in known.keys and not _is_off(given, known):
                remedy = "needs DeepSpeed 0.18.3 or later. Upgrade, or remove it."
                raise reader.error(f"{section}.{key}", remedy)


def read_training(config: object, using: Collection[str] = ()) -> Config:
    """Returns a copy of a training config for DeepSpeed, or raises ConfigError.

    `using` names those of the parts that are judged late which are now needed.
    """
    values, source = load(config)
    values, about = _for_this_release(values), _schema_for(values)
    reader = _Reader(source, {"aio", *_USED_LATER.difference(using)})
    copy = reader.section(values, about, "", used=True)
    _check_bf16_state(values, about, reader)
    if _check_nvme(copy, reader) or "writer" in copy.get("checkpoint", ()):
        _Reader(source).section({"aio": copy.get("aio")}, about, "", used=True)
    if copy.get("gradient_clipping", 0) is None:  # Without the key, some releases clip at 1.
        copy["gradient_clipping"] = 0.0
    if isinstance(copy.get("scheduler"), dict):
        copy["scheduler"].setdefault("params", {})
    return copy


def read_inference(config: object) -> Config:
    """Returns a copy of init_inference()'s config or keywords for DeepSpeed, or raises."""
    values, source = load(config)
    return _Reader(source).section(values, schema.inference(), "", used=True)
