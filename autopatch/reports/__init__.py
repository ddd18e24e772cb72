"""What happened in a process, its report file, and `autopatch report`."""
