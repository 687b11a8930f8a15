"""The binding of the optimizer step."""
