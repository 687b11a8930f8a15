"""Fixes to how DeepSpeed meets the programs that drive it, such as accelerate and Trainer."""
