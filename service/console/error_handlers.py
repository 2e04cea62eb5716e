"""Converts exceptions to HTTP error responses."""

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from fvedge.runtime.errors import (
    BackendError,
    CameraError,
    ConflictError,
    FvedgeError,
    InvalidInputError,
    ModelError,
    StorageError,
    UnknownPersonError,
)
from fvedge.service.console.roles import PermissionDeniedError

# An error type that is not listed has the status of its nearest listed base class.
STATUS_BY_ERROR_TYPE: dict[type[FvedgeError], int] = {
    InvalidInputError: 400,
    PermissionDeniedError: 403,
    UnknownPersonError: 404,
    ConflictError: 409,
    StorageError: 503,
    ModelError: 503,
    BackendError: 503,
    CameraError: 503,
    FvedgeError: 400,
}


async def handle_fvedge_error(_request: Request, error: FvedgeError) -> JSONResponse:
    """Build the response for an error that a request handler raised.

    Args:
        error: The error.

    Returns:
        A `{"detail": message}` response with the status from `STATUS_BY_ERROR_TYPE`.
    """
    status = next(STATUS_BY_ERROR_TYPE[base] for base in type(error).__mro__ if base in STATUS_BY_ERROR_TYPE)
    if isinstance(error, UnknownPersonError):  # its own message is written for users of the command line
        return JSONResponse({"detail": "That person or finger is not enrolled; reload the list."}, status)
    return JSONResponse({"detail": str(error)}, status)


async def handle_validation_error(_request: Request, error: RequestValidationError) -> JSONResponse:
    """Build a 422 response that omits the input, which may be a password or a finger image.

    Args:
        error: The validation failures, of which only the first is reported.

    Returns:
        A `{"detail": message}` response that names the invalid field.
    """
    first_failure = error.errors()[0]
    field_path = ".".join(ascii(part).strip("'")[:40] for part in first_failure["loc"])
    return JSONResponse({"detail": f"{field_path}: {first_failure['msg']}; correct it."}, 422)
