"""Where a value goes. Knows nothing of torch."""
