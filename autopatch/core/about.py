"""The package's own version."""

__version__ = "0.3.0"
