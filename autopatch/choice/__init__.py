"""Which config runs: pins, recording and agreement between ranks. Plain data in and out; see `decide`."""
