"""The CPU device: generated vector kernels on a persistent thread team."""
