"""Access control, request limits and security headers, applied before routing."""

import asyncio
import hmac
import traceback
from dataclasses import dataclass
from urllib.parse import urlsplit

from polars.exceptions import PanicException
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chartcast.core.errors import SetupError
from chartcast.core.network import is_loopback
from chartcast.core.progress import log
from chartcast.core.reason_codes import Code
from chartcast.serve import limits
from chartcast.serve.errors import RequestError

_MIN_TOKEN_LENGTH = 16
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class AccessConfig:
    """Who may connect to the server.

    Attributes:
        host: Address to listen on.
        token: Bearer token that clients must send, if any.
        allowed_hosts: Additional names to accept in the Host header.

    Raises:
        SetupError: If the server is reachable remotely and has no token, or if the token is too short or not ASCII.
    """

    host: str = "127.0.0.1"
    token: str | None = None
    allowed_hosts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.token is None and self.is_remote:
            raise SetupError(
                "CHARTCAST_TOKEN is required, because other machines could reach this server. "
                "To generate a token, run: python -c 'import secrets; print(secrets.token_urlsafe())'"
            )
        if self.token is not None and not (len(self.token) >= _MIN_TOKEN_LENGTH and self.token.isascii()):
            raise SetupError(f"CHARTCAST_TOKEN must have at least {_MIN_TOKEN_LENGTH} characters, all of them ASCII.")

    @property
    def is_remote(self) -> bool:
        """Whether other machines can reach the server. An allowed host other than loopback implies a reverse proxy."""
        return not all(map(is_loopback, (self.host, *self.allowed_hosts)))


class AccessMiddleware:
    """ASGI middleware that authorizes requests, limits their bodies, and converts exceptions to error responses.

    Args:
        app: The wrapped application.
        access: Accepted host names and the token.
        public_paths: Paths that reveal nothing about the model, and so need no token.
    """

    def __init__(self, app: ASGIApp, access: AccessConfig, public_paths: frozenset[str]) -> None:
        self.app, self.access, self.public_paths = app, access, public_paths
        self.allowed_hosts = {name.lower() for name in (*_LOOPBACK_HOSTS, access.host, *access.allowed_hosts)}
        self.active_request_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        try:
            self._authorize_request(scope)
            handle_request = self._handle_post if scope["method"] == "POST" else self.app
            await handle_request(scope, receive, send_with_headers)
        except RequestError as error:
            await error.to_response()(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except (Exception, PanicException) as error:
            # The message of an exception may quote a record, so only its type and its traceback are logged.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("%s while handling a request:\n%s", type(error).__name__, frames)
            detail = "Internal server error. The server's log has the traceback."
            response = RequestError(500, "server", detail, code=Code.SERVER_FAILURE).to_response()
            await response(scope, receive, send_with_headers)

    def _authorize_request(self, scope: Scope) -> None:
        # Another site's page can reach a loopback server by DNS rebinding or by a cross-site request. The Host header
        # reveals the first, and the Origin header the second.
        headers = Headers(scope=scope)
        host, server_address = headers.get("host", "").lower(), (scope.get("server") or [""])[0]
        if _parse_hostname(host) not in {*self.allowed_hosts, server_address}:
            detail = "The Host header is not an allowed host. Add it with the allow-host option of chartcast serve."
            raise RequestError(400, "Host", detail)
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            raise RequestError(403, "Origin", "Cross-origin requests are not allowed: Origin must match Host.")
        if self.access.token and scope["path"] not in self.public_paths:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode(), self.access.token.encode()):
                detail = "The token is missing or invalid. Send it as 'Authorization: Bearer TOKEN'."
                raise RequestError(401, "Authorization", detail, {"WWW-Authenticate": "Bearer"})

    async def _handle_post(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Buffer the body within the limits, then pass the request to the application."""
        if self.active_request_count >= limits.MAX_CONCURRENT_REQUESTS:
            detail = f"The limit of {limits.MAX_CONCURRENT_REQUESTS} concurrent requests is reached. Retry shortly."
            raise RequestError(429, "server", detail, {"Retry-After": "1"}, code=Code.LIMIT_EXCEEDED)
        self.active_request_count += 1
        try:
            buffered: list[Message] = [{"type": "http.request", "body": await _read_body(Request(scope, receive))}]

            async def receive_buffered() -> Message:
                return buffered.pop() if buffered else await receive()

            await self.app(scope, receive_buffered, send)
        finally:
            self.active_request_count -= 1


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    _check_body_size(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(limits.BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_body_size(len(body))  # a chunked body has no Content-Length
    except TimeoutError:
        detail = f"The body was not received within the timeout of {limits.BODY_TIMEOUT_SECONDS} seconds."
        raise RequestError(408, "body", detail, code=Code.LIMIT_EXCEEDED) from None
    return bytes(body)


def _check_body_size(byte_count: int) -> None:
    if byte_count > limits.MAX_BODY_BYTES:
        limit_mb = limits.MAX_BODY_BYTES >> 20
        detail = f"The body exceeds the limit of {limit_mb} MB. Send fewer patients, or use chartcast predict."
        raise RequestError(413, "body", detail, code=Code.LIMIT_EXCEEDED)


def _parse_hostname(host_header: str) -> str | None:
    try:
        return urlsplit(f"//{host_header}").hostname
    except ValueError:
        return None
