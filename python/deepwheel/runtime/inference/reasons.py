"""The reasons for which a stack of layers runs transformers' own code."""


class Unfit(Exception):
    """Native code cannot stand in for a model or a call. The user is told why, once."""


class Routine(Unfit):
    """A reason that needs no warning, such as a long prompt or training."""
