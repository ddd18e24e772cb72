"""Which config runs: pins, recording and agreement. Plain data in and out."""
