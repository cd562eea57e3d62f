"""Classification of network addresses."""

from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    """Return whether `host`, a name or an IP address, refers to this machine's loopback interface."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
