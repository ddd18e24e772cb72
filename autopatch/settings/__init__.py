"""Where a setting goes. The rules are in docs/settings.md."""
