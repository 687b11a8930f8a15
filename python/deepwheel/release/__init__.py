"""Makes DeepSpeed wheels from a source release and our runtime. Never imports torch."""
