"""Versions of the running code."""

import hashlib
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path


def get_library_versions() -> dict[str, str]:
    """Return the installed version of chartcast and of each library that affects predictions, by name."""
    return {name: version(name) for name in ("chartcast", "lightgbm", "numba", "numpy", "polars", "torch")}


@cache
def get_build_info() -> dict[str, str]:
    """Return the versions that must match for two processes to give identical results, by name.

    A hash of the source is included, since edits to a checkout do not change its version number.
    """
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return get_library_versions() | {"Python": python_version, "chartcast's code": digest.hexdigest()[:16]}
