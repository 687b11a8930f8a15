"""The modules of a layer as a family's description sees them, and the audit of what it left out."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from .classes import Injected, has_own, parameter_names, plain_class
from .reasons import Routine, Unfit
from .stock import Code, code_of, is_stock_class
from .watch import Watch

# From transformers 5, hooks from this module stay on a model once it has returned hidden states.
RECORDER = "transformers.utils.output_capturing"

# The attributes that a layer's own code may read and a description need not.
_HARMLESS = {
    # Sizes, which the weights' shapes settle
    *("num_heads", "num_attention_heads", "num_key_value_heads", "num_key_value_groups", "nf"),
    *("hidden_size", "embed_dim", "all_head_size", "split_size", "intermediate_size"),
    *("normalized_shape", "rotary_ndims", "rotary_dim"),
    # What matters only in training
    *("p", "inplace", "dropout", "dropout_prob", "attention_dropout"),
    *("hidden_dropout", "activation_dropout", "gradient_checkpointing"),
    # Other ways to the same result
    *("pretraining_tp", "slow_but_exact", "reorder_and_upcast_attn", "require_contiguous_qkv"),
    *("chunk_size_feed_forward", "seq_len_dim", "act", "config"),
}

_ABSENT: Any = object()


def _state(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _has_hub_kernel(module: nn.Module) -> bool:
    """Whether its forward is a kernel from the Hub, which must compute what the class does.

    On a GPU, from_pretrained() of transformers 5 gives norms and activations those by default.
    """
    layer = getattr(vars(module).get("_kernel_repo"), "layer_name", None)
    return getattr(module.forward, "__qualname__", None) == f"{layer}.forward"


class Part:
    """A module of a layer. An attribute gives a child as a Part, or else a setting or a weight.

    What is read is noted, so that a change to it is seen, and so is anything that was not read.
    """

    def __init__(self, module: nn.Module, path: str, watch: Watch) -> None:
        self.module, self.path, self.watch = module, path, watch
        self.kind = plain_class(module)
        self._children: dict[str, Part | None] = {}
        self._read: set[str] = set()
        watch.module(module)

    def __getattr__(self, name: str) -> Any:
        if (value := self._find(name)) is _ABSENT:
            raise Unfit(f"{self.path} has no {name}")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        """Returns an attribute if the module has it, and its code on this release reads it."""
        value = self._find(name) if name in self.code.words else _ABSENT
        return default if value is _ABSENT else value

    def has(self, name: str) -> bool:
        return self._find(name) is not _ABSENT

    def takes(self, argument: str) -> bool:
        return argument in parameter_names(self.kind)

    def leave(self, name: str) -> Any:
        """Returns a child, or None, which is run as it is or is not needed. It is not audited."""
        self._children[name] = None
        return self.module._modules.get(name)

    def configured(self, name: str) -> Any:
        """Returns a setting of the module's config, or None if there is none."""
        if (config := self._find("config")) is _ABSENT:
            return None
        for key in (name, f"{name}_internal"):  # _attn_implementation is a property
            self.watch.entry(vars(config), key)
        return getattr(config, name, None)

    @property
    def class_name(self) -> str:
        kind = self.kind
        return kind.__name__ if is_stock_class(kind) else f"{kind.__module__}.{kind.__name__}"

    @functools.cached_property
    def code(self) -> Code:
        self.watch.code(code := code_of(self.kind))
        return code

    def _find(self, name: str) -> Any:
        module, is_new = self.module, name not in self._read
        self._read.add(name)
        if (child := module._modules.get(name)) is not None:
            if name not in self._children:
                self._children[name] = Part(child, f"{self.path}.{name}", self.watch)
            return self._children[name]
        if name in module._parameters:
            return dict.get(module._parameters, name)
        owner = module._buffers if name in module._buffers else vars(module)
        value = owner.get(name, _ABSENT)
        if is_new and value is not _ABSENT:
            self.watch.entry(owner, name)
            if isinstance(value, Tensor):
                self.watch.probe(functools.partial(_state, value))
        return value

    def audit_code(self, home: str) -> None:
        """Raises Unfit unless a call of the module runs its stock code, and nothing else.

        A module with children must come from `home`, the file of transformers that has the layer.
        """
        module, path = self.module, self.path
        if not is_stock_class(self.kind) or (module._modules and self.kind.__module__ != home):
            raise Unfit(f"{path} is a {self.class_name}, which is not what transformers has there")
        if isinstance(module, Injected) and not self.watch.probe(module.is_unpatched):
            raise Unfit(f"{self.class_name}.forward has been replaced")
        if self.code.replaced:
            raise Unfit(f"{self.code.replaced} has been replaced")
        for method in (*self.code.methods, "_compiled_call_impl"):
            if has_own(module, method) and not (method == "forward" and _has_hub_kernel(module)):
                raise Unfit(f"{path} has its own {method}")
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if any(getattr(hook, "__module__", "") != RECORDER for hook in hooks):
            raise Unfit(f"{path} has a hook")
        if self.get("training"):
            raise Routine(f"{path} is in train mode")

    def audit(self, home: str) -> None:
        """Raises Unfit unless what was read is all that the module's result depends on."""
        self.audit_code(home)
        module, path = self.module, self.path
        weights = {key for key, each in dict.items(module._parameters) if each is not None}
        settings = (vars(module).keys() | module._buffers.keys()) & self.code.words
        unread = (weights | settings) - self._read - _HARMLESS - self.code.methods
        if unread := {each for each in unread if not each.startswith("_")}:
            raise Unfit(f"{path} has {min(unread)}, which native code does not know")
        for key, child in module._modules.items():
            if child is not None and key not in self._children:
                unused = self._find(key)
                if unused.kind is not nn.Dropout:
                    raise Unfit(f"{unused.path} is a {unused.class_name}, which no step describes")
            if part := self._children.get(key):
                part.audit(home)
