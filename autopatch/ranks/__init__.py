"""Many processes: who am I, whose winner counts, whose cache folder is whose."""
