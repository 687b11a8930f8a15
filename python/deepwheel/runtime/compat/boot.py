"""Installs the hook. The first line of deepspeed/__init__.py in our wheels imports this module."""

from . import hook, versions

versions.require_torch()
hook.install(may_compile=False)
