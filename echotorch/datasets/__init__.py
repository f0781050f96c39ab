"""Collections of loops: discovery in a directory tree, and loading through a torch ``DataLoader``."""
