"""Imported by the first line of deepspeed/__init__.py in our DeepSpeed wheels."""

from . import hook

hook.install(may_compile=False)
