"""Every error that clio-ml raises. `reason` is stable, and is what crosses the wire."""

import warnings
from pathlib import Path
from typing import ClassVar

_OUR_FILES = str(Path(__file__).parent.with_name("clio_"))  # begins the paths of clio_client and clio_ml


class ClioError(Exception):
    reason: ClassVar[str] = "INTERNAL"


class InputError(ClioError, ValueError):
    """The caller's input is at fault; sending it again will not help."""

    reason = "INVALID_INPUT"


class DataError(InputError):
    """Rows, weights or centroids that cannot be used."""

    reason = "INVALID_DATA"


class ParamsError(InputError):
    """An option that is unknown, out of range, or at odds with another or with the data."""

    reason = "INVALID_PARAMS"


class LimitError(InputError):
    """Input past one of the product's stated limits."""

    reason = "LIMIT_EXCEEDED"


class NotFoundError(InputError):
    reason = "NOT_FOUND"


class NameTakenError(InputError):
    reason = "NAME_TAKEN"


class AuthError(ClioError):
    """The token is missing, unknown or revoked."""

    reason = "UNAUTHENTICATED"


class ConfigError(InputError):
    """A setting of the server or of a connection that is unknown, unreadable or unsafe."""

    reason = "INVALID_CONFIG"


class ResourceError(ClioError):
    """Not enough memory, disk or quota for this request."""

    reason = "RESOURCE_EXHAUSTED"


class StorageError(ClioError):
    """Stored data is damaged or cannot be read."""

    reason = "STORAGE"


class DeviceError(ClioError):
    """The GPU is missing, failed its probe, or faulted."""

    reason = "DEVICE"


class UnavailableError(ClioError):
    """No server or scheduler answers."""

    reason = "UNAVAILABLE"


class JobCancelledError(ClioError):
    reason = "CANCELLED"


class DeadlineError(ClioError, TimeoutError):
    reason = "DEADLINE"


class ClioWarning(UserWarning):
    """A result is right, but may not be what the caller hoped for."""


def warn(text: str, category: type[Warning] = ClioWarning) -> None:
    """Warn at the caller's own line, however deep in our code this is."""
    warnings.warn(text, category, stacklevel=2, skip_file_prefixes=(_OUR_FILES,))
