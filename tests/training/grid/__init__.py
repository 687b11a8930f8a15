"""The training grid: DeepSpeed in each pair of settings, beside the same run in plain torch."""
