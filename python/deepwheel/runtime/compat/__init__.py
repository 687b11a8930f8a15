"""The import hook and its fixes: the only code that patches DeepSpeed's modules."""
