"""The import hook and its fixes: the only code that touches DeepSpeed's modules."""
