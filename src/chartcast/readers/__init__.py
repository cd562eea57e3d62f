"""Read an export, in any supported format, into `Records`."""

from chartcast.readers.pipeline import read_records

__all__ = ["read_records"]
