"""The offloaded update in two passes: one takes a gradient in, and the other steps."""
