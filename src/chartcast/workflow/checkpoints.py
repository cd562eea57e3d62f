"""Checkpoints of finished folds, from which an interrupted comparison resumes."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from chartcast.core.parallel import count_cores
from chartcast.core.storage.atomic_write import write_file_atomically
from chartcast.core.versions import get_build_info
from chartcast.models.base import LearningCurve
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.model_config import ModelConfig
from chartcast.workflow.validation_splits import ValidationScheme

_FILE_NAME = re.compile(r"[0-9a-f]{64}\.safetensors")
_PARTIAL_FILE_NAME = re.compile(rf"\.{_FILE_NAME.pattern}\.[0-9a-f]{{8}}\.partial")
_MARKER_NAME = ".created-by-chartcast"
"""Marks a directory that did not exist before the first checkpoint, so that a resumed run may remove it too."""


class FoldResult(NamedTuple):
    """The result of one model on one fold.

    Attributes:
        risks: Predictions for the fold's test rows, shape (test_row_count, output_count).
        seconds: Time spent fitting and predicting.
        curves: Learning curves of the first member.
        importance: Permutation importance by variable. Empty except for the main model.
    """

    risks: np.ndarray
    seconds: float
    curves: list[LearningCurve]
    importance: dict[str, float]


@dataclass(frozen=True)
class Checkpoints:
    """A directory with one file for each finished model and fold.

    Attributes:
        directory: Where the files are.
        fingerprint: Hash of the data, the folds, the settings and the code. File names derive from it, so that the
            checkpoints of another run are never loaded.
    """

    directory: Path
    fingerprint: bytes

    @classmethod
    def create(
        cls, directory: Path, dataset: Dataset, scheme: ValidationScheme, main_config: ModelConfig, seed: int
    ) -> Checkpoints:
        """Return the checkpoints in `directory` for this `dataset`, `scheme`, `main_config` and `seed`."""
        cohort, digest = dataset.cohort, hashlib.sha256()
        settings = [
            dataset.study.to_sanitized_dict(),
            cohort.history.variables,
            main_config.name,
            seed,
            count_cores(),
            get_build_info(),
        ]
        digest.update(json.dumps(settings).encode())
        arrays = [cohort.history.birth, *cohort.outcomes, *(cohort.visits or ())]
        arrays += [cohort[column] for column in ("patient", "predict_at", "elapsed", "group")]
        arrays += [rows for fold in scheme.folds for rows in (fold.train["candidate"], fold.test)]
        event_arrays = (array for rows in cohort.split_shards() for array in cohort.load_shard(rows).history.events)
        for array in chain(arrays, event_arrays):
            digest.update(str(np.shape(array)).encode())
            digest.update(np.ascontiguousarray(array).data)
        return cls(directory, digest.digest())

    def load(self, configs: Sequence[ModelConfig], fold_index: int) -> dict[str, FoldResult]:
        """Return the saved results of `configs` on fold `fold_index`, by model name. Unreadable files are ignored."""
        results = {config.name: _read_result(self._get_path(config, fold_index)) for config in configs}
        return {name: result for name, result in results.items() if result}

    def save(self, config: ModelConfig, fold_index: int, result: FoldResult) -> None:
        """Save `result` of `config` on fold `fold_index`, in a file that only its owner can read."""
        metadata = {"details": json.dumps([result.seconds, result.curves, result.importance])}
        content = safetensors.numpy.save({"risks": np.ascontiguousarray(result.risks)}, metadata)
        is_new_directory = not self.directory.exists()
        with write_file_atomically(self._get_path(config, fold_index), private=True) as temp_path:
            temp_path.write_bytes(content)
        if is_new_directory:
            with write_file_atomically(self.directory / _MARKER_NAME, private=True):
                pass

    def clear(self) -> None:
        """Delete the checkpoints, and the directory if it was created for them and holds nothing else."""
        with suppress(OSError):
            for path in list(self.directory.iterdir()):
                if _PARTIAL_FILE_NAME.fullmatch(path.name) or (_FILE_NAME.fullmatch(path.name) and _read_result(path)):
                    path.unlink()
            (self.directory / _MARKER_NAME).unlink()
            self.directory.rmdir()

    def _get_path(self, config: ModelConfig, fold_index: int) -> Path:
        name = hashlib.sha256(self.fingerprint + repr((config, fold_index)).encode()).hexdigest()
        return self.directory / f"{name}.safetensors"


def _read_result(path: Path) -> FoldResult | None:
    """Return the checkpoint at `path`, or None if the file is missing, damaged or not a checkpoint."""
    try:
        with safetensors.safe_open(path, "np") as file:
            risks = file.get_tensor("risks")
            seconds, curves, importance = json.loads(file.metadata()["details"])
    except OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError:
        return None
    return FoldResult(risks, seconds, [LearningCurve(*curve) for curve in curves], importance)
