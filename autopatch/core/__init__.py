"""What every other folder needs: options, messages, locks, ranks, patching and upstream versions."""
