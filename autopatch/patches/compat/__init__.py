"""What only older releases need. Each file goes when its last release is no longer supported."""
