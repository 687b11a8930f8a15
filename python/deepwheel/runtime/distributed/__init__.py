"""A torch.distributed backend for systems where nccl is missing and gloo is not enough."""
