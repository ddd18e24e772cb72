"""Ratios measured side by side: `python -m benchmarks cpu`, `gpu`, or the names of single modules."""
