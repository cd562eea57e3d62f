"""The HTTP prediction server and its single-patient page."""

from chartcast.serve.app import create_app
from chartcast.serve.middleware import AccessConfig
from chartcast.serve.server import open_listener, run_server

__all__ = ["AccessConfig", "create_app", "open_listener", "run_server"]
