"""Writing log records to standard error.

No record holds a path, a study label, a header value or an exception's message: each may name a patient.
"""

import logging
from collections.abc import Callable

# Not the root logger: pydicom's debug records hold the headers' values.
_PACKAGE_NAMES = ("echotorch", "echotorch_kernels")
_FORMAT = "%(asctime)s %(levelname)s %(name)s[%(process)d]: %(message)s"


def get_log_level() -> int:
    """Return the effective level of the ``echotorch`` logger, to pass on to a worker process."""
    return logging.getLogger("echotorch").getEffectiveLevel()


def enable_stderr_logging(level: int) -> Callable[[], None]:
    """Write this project's records at ``level`` and above to standard error.

    Returns:
        A function that restores the previous configuration.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(_FORMAT))
    previous_levels = {logger: logger.level for logger in map(logging.getLogger, _PACKAGE_NAMES)}
    for logger in previous_levels:
        logger.addHandler(handler)
        logger.setLevel(level)

    def restore_loggers() -> None:
        for logger, previous_level in previous_levels.items():
            logger.removeHandler(handler)
            logger.setLevel(previous_level)

    return restore_loggers
