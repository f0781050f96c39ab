"""The definition of each benchmark case: its inputs, its timed call and the check of its result."""
