"""The model file: a zip archive of a JSON manifest, safetensors arrays and LightGBM text. Loading it runs no code."""

import hashlib
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import safetensors.numpy

from chartcast.core.errors import ChartcastError, ModelError, StorageError
from chartcast.core.reason_codes import Code
from chartcast.core.state import State
from chartcast.core.storage.atomic_write import write_file_atomically
from chartcast.core.versions import get_library_versions

FORMAT_VERSION = 3
MAX_UNPACKED_BYTES = 2**30
"""A large real model unpacks to a few tens of megabytes."""
MAX_JSON_BYTES = 2**25
"""Parsed JSON can take thirty times the memory of its text."""

_MANIFEST_ENTRY, _VALUES_ENTRY, _ARRAYS_ENTRY = "manifest.json", "values.json", "arrays.safetensors"
_MAX_EXPANSION_RATIO = 50
_EXPANSION_ALLOWANCE_BYTES = 2**22
_MAX_CAUSE_LENGTH = 200


def write_archive(path: Path, study: dict[str, object], state: State) -> None:
    """Write a model file atomically to `path`, from the sanitized `study` and the predictor's `state`."""
    if path.is_file() and path.stat().st_size and not _is_model_file(path):
        message = f"{path} exists and is not a model file. Choose another path, such as model.chartcast."
        raise StorageError(message, code=Code.OUTPUT_EXISTS)
    arrays = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in state.arrays.items()})
    entries = {_VALUES_ENTRY: json.dumps(state.values).encode(), _ARRAYS_ENTRY: arrays}
    entries |= {name: text.encode() for name, text in state.texts.items()}
    checksums = _compute_checksums(entries, study)
    manifest = {"format": FORMAT_VERSION, "study": study, "libraries": get_library_versions(), "checksums": checksums}
    with write_file_atomically(path) as temp_path, zipfile.ZipFile(temp_path, "w") as archive:
        for name, content in ({_MANIFEST_ENTRY: json.dumps(manifest, indent=1).encode()} | entries).items():
            # A default ZipInfo has a fixed timestamp, so the same model always gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)


def read_archive(path: Path) -> tuple[dict[str, object], State]:
    """Read a model file and verify its checksums.

    Args:
        path: The model file.

    Returns:
        The stored study, and the predictor's state migrated to `FORMAT_VERSION`.

    Raises:
        ModelError: If the file is missing, damaged, too large or of a newer format.
    """
    if path.is_dir():
        raise ModelError(f"{path} is a directory. Give the model file, such as {path / 'model.chartcast'}.")
    with translate_load_errors(path), zipfile.ZipFile(path) as archive:
        _check_unpacked_size(archive, path)
        manifest = json.loads(_read_entry(archive, _MANIFEST_ENTRY))
        if manifest["format"] > FORMAT_VERSION:
            raise ModelError(
                f"{path.name} has format {manifest['format']}, from a newer chartcast. This version reads formats up "
                f"to {FORMAT_VERSION}. Upgrade chartcast to load it.",
                code=Code.UNSUPPORTED_FORMAT,
            )
        entries = {name: _read_entry(archive, name) for name in archive.namelist() if name != _MANIFEST_ENTRY}
        if _compute_checksums(entries, manifest["study"]) != manifest["checksums"]:
            raise ValueError("the entries do not match the checksums in the manifest")
        values, arrays = json.loads(entries.pop(_VALUES_ENTRY)), safetensors.numpy.load(entries.pop(_ARRAYS_ENTRY))
        # Raises for a lone surrogate, which JSON can escape but Polars cannot store.
        json.dumps(values, ensure_ascii=False).encode()
        state = State(values, arrays, {name: content.decode() for name, content in entries.items()})
        for version in range(manifest["format"], FORMAT_VERSION):
            _MIGRATIONS[version](state)
        return manifest["study"], state


@contextmanager
def translate_load_errors(path: Path) -> Iterator[None]:
    """Convert errors that are raised while loading the model file at `path` to `ModelError`."""
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise ModelError(f"Cannot open the model file {path}: {error.strerror}.") from None
    except ChartcastError, ImportError:
        raise
    except Exception as error:  # zipfile, NumPy, Numba, LightGBM and PyTorch each have their own exception types
        cause = str(error).partition("\n")[0][:_MAX_CAUSE_LENGTH]
        raise ModelError(
            f"{path.name} is damaged, or is not a chartcast model ({cause}). Copy it again from its source, or retrain."
        ) from None


def _is_model_file(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return _ARRAYS_ENTRY in archive.namelist()
    return path.suffix == ".chartcast"  # a damaged one


def _add_competing_weights(state: State) -> None:
    if "ensemble/links" in state.arrays:
        state.arrays["ensemble/rivalry"] = np.zeros(state.arrays["ensemble/links"].shape[1])


def _add_time_precisions(state: State) -> None:
    state.values["plan"] |= {"time_precisions": {}, "has_discharge_at_day_end": False}


_MIGRATIONS = {1: _add_competing_weights, 2: _add_time_precisions}
"""For each released format version, the function that upgrades its state in place to the next version."""


def _check_unpacked_size(archive: zipfile.ZipFile, path: Path) -> None:
    """Reject a zip bomb by the sizes that its entries declare."""
    entries = archive.infolist()
    total_bytes = sum(entry.file_size for entry in entries)
    json_bytes = sum(entry.file_size for entry in entries if entry.filename in (_MANIFEST_ENTRY, _VALUES_ENTRY))
    max_total_bytes = min(MAX_UNPACKED_BYTES, _EXPANSION_ALLOWANCE_BYTES + _MAX_EXPANSION_RATIO * path.stat().st_size)
    for size, limit in ((total_bytes, max_total_bytes), (json_bytes, MAX_JSON_BYTES)):
        if size > limit:
            message = f"{path.name} unpacks to over {limit >> 20:,} MB, which is the limit for this model file."
            raise ModelError(message, code=Code.LIMIT_EXCEEDED)


def _read_entry(archive: zipfile.ZipFile, name: str) -> bytes:
    # zipfile decompresses no more than the declared size only for deflate, and only if read() is given that size.
    entry = archive.getinfo(name)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"entry '{name}' has compression method {entry.compress_type}, expected deflate")
    with archive.open(entry) as stream:
        return stream.read(entry.file_size)


def _compute_checksums(entries: dict[str, bytes], study: object) -> dict[str, str]:
    contents = entries | {"study": json.dumps(study).encode()}
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
