"""What every floor needs: options, messages, locks, ranks, patching and upstream versions."""
