"""File formats. Each format's library is imported only when a file needs it."""

from echotorch.io.cine_reader import read_cine

__all__ = ["read_cine"]
