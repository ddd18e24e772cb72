"""One file for each hazard of concurrent compiles."""
