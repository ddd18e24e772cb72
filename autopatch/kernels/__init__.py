"""Patches for the tuners of Triton and inductor, and for their caches."""
