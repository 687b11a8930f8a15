"""Facts about NVIDIA's packages and torch's CUDA builds. Needs no torch."""
