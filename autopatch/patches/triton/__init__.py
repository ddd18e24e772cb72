"""Triton: its autotuner, compiler, allocator and cache folder."""
