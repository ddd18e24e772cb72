"""Triton: the tuning lock, the warm path, the allocator and pins."""
