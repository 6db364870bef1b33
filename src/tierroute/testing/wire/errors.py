"""The API's error responses."""

from tierroute.testing.wire.blocks import Json

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    408: "timeout_error",
    529: "overloaded_error",
}


class Rejected(Exception):
    """The API would refuse this request."""

    def __init__(self, message: str, *, status: int = 400, error_code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.error_code = status, error_code


def error_type(status: int) -> str:
    return ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")


def status_of(kind: str) -> int:
    return next((status for status, name in ERROR_TYPES.items() if name == kind), 500)


def error_body(kind: str, message: str, error_code: str | None = None) -> Json:
    details = {"details": {"error_code": error_code}} if error_code else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}
