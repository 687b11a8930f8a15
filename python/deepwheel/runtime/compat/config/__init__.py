"""Reads configs as people type them, before DeepSpeed does."""


class ConfigError(ValueError):
    """A config cannot be read, or does not say what its author can have meant."""
