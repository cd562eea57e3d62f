"""Error responses, which name the invalid field of a request and contain none of its values."""

from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse

from chartcast.core.diagnostics import Audience, Diagnostic
from chartcast.core.errors import ChartcastError
from chartcast.core.reason_codes import Code
from chartcast.serve.schemas import PatientRecords, TableTooLargeError

_CLIENT = Audience(shows_patient_values=False, format_parameter="'{}'".format)
_MAX_KEY_LENGTH = 60


class RequestError(Exception):
    """An HTTP error response.

    Args:
        status: HTTP status code.
        field: Part of the request at fault, such as `tables.labs[2].date`.
        detail: Message, which must not contain values from the request.
        headers: Additional response headers.
        code: Stable identifier of the cause.
    """

    def __init__(
        self,
        status: int,
        field: str,
        detail: str,
        headers: Mapping[str, str] | None = None,
        *,
        code: Code = Code.INVALID_REQUEST,
    ) -> None:
        self.status, self.field, self.detail, self.headers, self.code = status, field, detail, headers, code

    def to_response(self) -> JSONResponse:
        """Return the response, whose body has the fields of `ErrorResponse`."""
        return JSONResponse({"code": self.code, "field": self.field, "detail": self.detail}, self.status, self.headers)


def convert_validation_errors(errors: Sequence[Mapping[str, Any]]) -> RequestError:
    """Return the first of pydantic's `errors` with only its location and rule, since an error also holds the input."""
    error = errors[0]
    if error["type"] == "json_invalid":
        return RequestError(400, "body", f"The body is not valid JSON at character {error['loc'][-1]}.")
    if isinstance(error.get("input"), bytes):
        return RequestError(415, "Content-Type", "Content-Type must be application/json.")
    segments = (f"[{key}]" if isinstance(key, int) else f".{sanitize_key(key)}" for key in error["loc"][1:])
    field = "".join(segments).removeprefix(".") or "body"
    # For an exception from a validator in schemas.py, `ctx` holds the exception, and `msg` adds a prefix to its text.
    cause = error["ctx"]["error"] if error["type"] == "value_error" else error["msg"]
    code = Code.LIMIT_EXCEEDED if isinstance(cause, TableTooLargeError) else Code.INVALID_REQUEST
    return RequestError(422, field, f"{field}: {cause}.", code=code)


def convert_error(error: ChartcastError, records: PatientRecords) -> RequestError:
    """Return `error`, which was raised while reading `records`, as a response without patient values."""
    diagnostic = error.diagnostic
    if records.bundle is not None and (diagnostic.code, diagnostic.key) == (Code.MISSING_TABLE, "data.path"):
        # The reader's message names the temporary file and a study key, which mean nothing to a client.
        return RequestError(422, "bundle", "The Bundle has no Patient resources.", code=diagnostic.code)
    return RequestError(422, _locate_field(diagnostic, records), diagnostic.render(_CLIENT), code=diagnostic.code)


def sanitize_key(key: str) -> str:
    """Return `key`, a JSON key of a request, truncated and escaped to printable ASCII for use in a response."""
    return ascii(key[:_MAX_KEY_LENGTH])[1:-1]


def _locate_field(diagnostic: Diagnostic, records: PatientRecords) -> str:
    if diagnostic.parameters:
        return diagnostic.parameters[0]
    location = diagnostic.location
    if records.bundle is not None or location.table is None:
        return records.main_field
    column = f".{location.column}" if location.column else ""
    if location.table in records.files:
        return f"files.{location.table}{column}"
    index = f"[{location.row - 1}]" if location.row else ""
    return f"tables.{location.table}{index}{column}"
