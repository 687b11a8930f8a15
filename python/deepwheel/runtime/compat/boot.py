"""Imported by the first line of deepspeed/__init__.py in our DeepSpeed wheels."""

from . import hook, versions

versions.require_torch()
hook.install(may_compile=False)
