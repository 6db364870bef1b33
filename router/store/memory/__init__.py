"""The store that keeps runs in the memory of one process."""
