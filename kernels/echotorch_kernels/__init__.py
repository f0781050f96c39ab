"""The array engine: stateless batched tensor functions with no dependency on anatomy, files or models."""
