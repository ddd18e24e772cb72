"""The doctor. It examines other interpreters, and changes nothing."""
