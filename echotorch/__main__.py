"""``python -m echotorch``."""

from echotorch.cli import main

main()
