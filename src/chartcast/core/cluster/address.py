"""Validation of the cluster addresses that patient records may be sent to."""

from urllib.parse import urlsplit

from chartcast.core.diagnostics import Parameter
from chartcast.core.errors import ParameterError, SetupError
from chartcast.core.network import is_loopback


def validate_address(address: str) -> str:
    """Check that a scheduler or worker address is either on loopback or encrypted.

    Args:
        address: `tls://HOST:PORT`, `tcp://HOST:PORT`, or `HOST:PORT`, which means TCP.

    Returns:
        The address rebuilt from its scheme, host and port, so that Dask cannot parse it differently.

    Raises:
        ParameterError: If `address` is malformed.
        SetupError: If `address` is not on loopback and does not use TLS.
    """
    try:
        url = urlsplit(address if "://" in address else f"tcp://{address}")
        scheme, host, port = url.scheme, url.hostname, url.port
    except ValueError:
        scheme, host, port = "", None, None
    if scheme not in ("tcp", "tls") or not (host and port):
        # The value is not repeated, since a malformed URL may contain a password.
        raise ParameterError(t"{Parameter('cluster')} must have the form tls://HOST:PORT or tcp://127.0.0.1:PORT.")
    address = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    if scheme != "tls" and not is_loopback(host):
        raise SetupError(
            t"{address} is not a loopback address, so patient records could cross a network unencrypted. Run the "
            t"cluster with TLS and set {Parameter('cluster')} to tls://HOST:PORT, or run all of it on 127.0.0.1."
        )
    return address
