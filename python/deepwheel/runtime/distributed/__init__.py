"""A torch.distributed backend for where nccl is missing and gloo falls short."""
