import enum
import sys
import warnings


class LogLevel(enum.IntEnum):
    VERBOSE = 0
    INFO = 1
    WARNING = 2
    ERROR = 3
    FATAL = 4


def log(threshold: LogLevel, level: LogLevel, message: str) -> None:
    if level < threshold:
        return
    if level >= LogLevel.WARNING:
        warnings.warn(message, stacklevel=2)
    else:
        print(message, file=sys.stderr)
