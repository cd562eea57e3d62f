"""Where a model's fingerprints are kept: in memory beside its predictor, and in a result's private directory."""

import hashlib
import json
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import safetensors.numpy

from chartcast.core.diagnostics import Parameter
from chartcast.core.errors import ParameterError
from chartcast.core.storage.atomic_write import write_file_atomically
from chartcast.predictor import Predictor
from chartcast.workflow.fingerprints.keys import CohortFingerprints

FINGERPRINTS_PATH = Path("private", "fingerprints.safetensors")
"""Relative to the directory of the model file."""

_FORMAT_VERSION = 1
_KEY_COLUMNS = ("id", "person", "kind", "key", "probability")
_PARAMETER = Parameter("fingerprints")


@dataclass(frozen=True)
class Fingerprints:
    """The fingerprints of the patients that a model learned from.

    Attributes:
        cohorts: The training cohort, followed by the cohort of each recalibration.
        is_complete: False if a model was recalibrated without the fingerprints of its training cohort.
    """

    cohorts: tuple[CohortFingerprints, ...]
    is_complete: bool = True


# By the identity of the ensemble, which copies of a predictor share. A predictor has no reference to its entry.
_fingerprints_by_ensemble: dict[int, Fingerprints] = {}


def register_fingerprints(predictor: Predictor, fingerprints: Fingerprints) -> None:
    """Keep `fingerprints` in this process for as long as `predictor`, or a copy of it, exists."""
    _fingerprints_by_ensemble[id(predictor.ensemble)] = fingerprints
    weakref.finalize(predictor.ensemble, _fingerprints_by_ensemble.pop, id(predictor.ensemble), None)


def save_fingerprints(predictor: Predictor, directory: Path) -> None:
    """Write the registered fingerprints of `predictor`, whose model file is in `directory`, for only their owner."""
    fingerprints, arrays = _fingerprints_by_ensemble[id(predictor.ensemble)], {}
    for index, cohort in enumerate(fingerprints.cohorts):
        arrays[f"{index}/variables"] = cohort.variables
        arrays |= {f"{index}/{name}": cohort.keys[name].to_numpy() for name in _KEY_COLUMNS}
    details = {
        "format": _FORMAT_VERSION,
        "model": _compute_model_digest(predictor),
        "cohort_count": len(fingerprints.cohorts),
        "is_complete": fingerprints.is_complete,
    }
    path = directory / FINGERPRINTS_PATH
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with write_file_atomically(path, private=True) as temp_path:
        temp_path.write_bytes(safetensors.numpy.save(arrays, {"details": json.dumps(details)}))


def locate_fingerprints(predictor: Predictor, path: str | Path | None) -> Path | None:
    """Return the fingerprint file that `path` names, or else the one beside the file of `predictor`, if it has one."""
    if path is not None:
        return Path(path, FINGERPRINTS_PATH) if Path(path).is_dir() else Path(path)
    return predictor.path and predictor.path.resolve().parent / FINGERPRINTS_PATH


def find_fingerprints(predictor: Predictor, path: str | Path | None) -> Fingerprints:
    """Find the fingerprints of a model.

    Args:
        predictor: The model.
        path: A fingerprint file, or the directory of a result. By default, the fingerprints are those of a training
            run in this process, or else those beside the model file.

    Returns:
        The fingerprints. They are empty and incomplete if `path` is None and none belong to this model.

    Raises:
        ParameterError: `path` is unreadable, or belongs to another model.
    """
    if path is None and (registered := _fingerprints_by_ensemble.get(id(predictor.ensemble))):
        return registered
    if file := locate_fingerprints(predictor, path):
        try:
            return _read_fingerprints(file, predictor)
        except ParameterError:
            if path is not None:  # otherwise no error, since a model file is meant to be copied without them
                raise
    return Fingerprints((), is_complete=False)


def _read_fingerprints(path: Path, predictor: Predictor) -> Fingerprints:
    try:
        with safetensors.safe_open(path, "np") as file:
            details = json.loads(file.metadata()["details"])
            if (details["format"], details["model"]) != (_FORMAT_VERSION, _compute_model_digest(predictor)):
                raise ParameterError(t"{_PARAMETER} must be the file that was written with this model, got {path}.")
            cohorts = tuple(
                CohortFingerprints(
                    file.get_tensor(f"{index}/variables"),
                    pl.DataFrame({name: file.get_tensor(f"{index}/{name}") for name in _KEY_COLUMNS}),
                )
                for index in range(details["cohort_count"])
            )
            return Fingerprints(cohorts, details["is_complete"])
    except OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError, pl.exceptions.PolarsError:
        message = t"{_PARAMETER} must be a readable {FINGERPRINTS_PATH.as_posix()} of a result, got {path}."
        raise ParameterError(message) from None


def _compute_model_digest(predictor: Predictor) -> str:
    """Hash the statistics of the training cohort and the calibration, which saving and loading do not change."""
    statistics, calibration = predictor.statistics, predictor.ensemble.calibration
    arrays = [statistics.quantiles, statistics.coverage, calibration.slope, calibration.intercept]
    arrays += [predictor.backgrounds[feature_set].table for feature_set in predictor.ensemble.featurizers]
    return hashlib.sha256(b"".join(np.asarray(array, "<f8").tobytes() for array in arrays)).hexdigest()
