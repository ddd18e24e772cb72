"""Ratios measured side by side: `python -m benchmarks cpu`, `gpu`, or a part such as `cold_start:crowds`."""
