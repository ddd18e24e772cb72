"""Autotune pins: the file format, the lookup and recording. Imports neither torch nor Triton."""
