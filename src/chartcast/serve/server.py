"""The listening socket and the uvicorn server."""

import socket

import uvicorn
from fastapi import FastAPI

from chartcast.core.errors import SetupError


def open_listener(host: str, port: int) -> socket.socket:
    """Open a listening TCP socket.

    Args:
        host: Host name or IP address to bind to.
        port: Port number, or 0 for any free port.

    Returns:
        The socket, which the caller must close.

    Raises:
        SetupError: If the address cannot be resolved or bound.
    """
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio disables Nagle's algorithm only if the socket states its protocol. With it, a response waits 40 ms.
        return socket.socket(family, socket_type, protocol, socket.create_server(address[:2], family=family).detach())
    except OSError as error:
        raise SetupError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


def create_server(app: FastAPI) -> uvicorn.Server:
    """Return an unstarted uvicorn server for `app`."""
    # There is no access log, because a client may put patient data in a path or a query string.
    return uvicorn.Server(uvicorn.Config(app, access_log=False, log_level="warning", server_header=False, ws="none"))


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Serve `app` on the socket `listener` until interrupted."""
    create_server(app).run([listener])
