"""Common data models. Each supplies the tables and columns that `core.study.data_models` lists for it."""

from pathlib import Path

from chartcast.core.study.data_models import DataConfig, DataModelName
from chartcast.readers.data_models.base import DataModel
from chartcast.readers.data_models.fhir import Fhir
from chartcast.readers.data_models.meds import Meds
from chartcast.readers.data_models.mimic import MimicIV
from chartcast.readers.data_models.omop import Omop

__all__ = ["DataModel", "detect_data_model", "open_data_model"]

_DATA_MODELS: dict[DataModelName, type[DataModel]] = {"meds": Meds, "omop": Omop, "mimic-iv": MimicIV, "fhir": Fhir}


def open_data_model(config: DataConfig, root: Path | str) -> DataModel:
    """Return the reader of the data model that `config` names, for the export at `root`."""
    return _DATA_MODELS[config.layout](root, config.database_schema)


def detect_data_model(directory: Path) -> DataModelName | None:
    """Return the name of the first data model that the files in `directory` match, or None."""
    return next((name for name, data_model in _DATA_MODELS.items() if data_model(directory).matches_root()), None)
