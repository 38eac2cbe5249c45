"""Errors as gRPC statuses, and back."""

from grpc import StatusCode

from clio_client import errors
from clio_client.contract.classes import error_class
from clio_client.errors import ClioError

REASON_KEY = "clio-reason"
_MOST_BYTES = 1500  # a status travels in headers, which have a small limit; escaping can triple this

_CODES: dict[type[ClioError], StatusCode] = {
    ClioError: StatusCode.INTERNAL,
    errors.InputError: StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: StatusCode.NOT_FOUND,
    errors.NameTakenError: StatusCode.ALREADY_EXISTS,
    errors.AuthError: StatusCode.UNAUTHENTICATED,
    errors.ResourceError: StatusCode.RESOURCE_EXHAUSTED,
    errors.StorageError: StatusCode.DATA_LOSS,
    errors.DeviceError: StatusCode.FAILED_PRECONDITION,
    errors.UnavailableError: StatusCode.UNAVAILABLE,
    errors.JobCancelledError: StatusCode.CANCELLED,
    errors.DeadlineError: StatusCode.DEADLINE_EXCEEDED,
}
_BY_CODE = {code: kind for kind, code in _CODES.items()}


def to_status(error: ClioError) -> tuple[StatusCode, str]:
    code = next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)
    return code, str(error).encode(errors="replace")[:_MOST_BYTES].decode(errors="ignore")


def from_status(code: StatusCode, text: str, reason: object) -> ClioError:
    """A status with no reason comes from gRPC itself; one with an unknown reason, from a later release."""
    kind = error_class(reason) or _BY_CODE.get(code, ClioError)
    return kind(text)
