"""Fixes that make the engine and ZeRO train to the weights that plain torch reaches."""
