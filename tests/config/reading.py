"""Reads a config as DeepSpeed does, without starting an engine."""

from deepspeed import DeepSpeedConfig


def read(**settings):
    return DeepSpeedConfig({"train_batch_size": 4, **settings})


def nested(path, value):
    """Turns "a.b" and a value into {"a": {"b": value}}."""
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


def at(config, path):
    for key in path.split("."):
        config = config[key]
    return config


def typed(value):
    """Pairs each value with its type, since 1 == 1.0 == True."""
    if isinstance(value, dict):
        return {key: typed(each) for key, each in value.items()}
    return list(map(typed, value)) if isinstance(value, (list, tuple)) else (type(value), value)
