"""torch's config modules, and how settings reach threads, pool tasks and child processes."""
