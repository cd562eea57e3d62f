"""Fingerprints of a model's training patients, with which external validation excludes them.

They are patient data, so they are never part of a predictor or of a model file.
"""

from chartcast.workflow.fingerprints.keys import CohortFingerprints
from chartcast.workflow.fingerprints.linkage import Overlap, find_overlap
from chartcast.workflow.fingerprints.storage import (
    Fingerprints,
    find_fingerprints,
    locate_fingerprints,
    register_fingerprints,
    save_fingerprints,
)

__all__ = [
    "CohortFingerprints",
    "Fingerprints",
    "Overlap",
    "find_fingerprints",
    "find_overlap",
    "locate_fingerprints",
    "register_fingerprints",
    "save_fingerprints",
]
