"""The configuration of a fit: a model with its hyperparameters, and the searches that model selection runs."""

from typing import Annotated, Any, NamedTuple

from pydantic import Field

from chartcast.core.errors import ParameterError, StudyError, suggest_closest
from chartcast.core.study import PositiveDuration, Settings, Study, parse_settings
from chartcast.core.study.settings import Texts
from chartcast.models import MODELS, ModelSettings, get_model_class
from chartcast.predictor import ModelSpec

AUTO = "auto"


class SearchOptions(Settings):
    """The keys under [model] that request a search. A result is selected only if it lowers the out-of-fold loss.

    Attributes:
        tune: Number of hyperparameter search trials for each base model. With None, `auto` derives it from `budget`.
        bins: Candidate bin widths, from a list under the key `bin`.
        subgroups: Whether to search for subgroup corrections, or the variables that define the candidate subgroups.
        related: Whether to test label dependence.
    """

    tune: Annotated[int, Field(ge=0, le=1000)] | None = None
    bins: tuple[PositiveDuration, ...] = ()
    subgroups: bool | Texts = False
    related: bool = False


class AutoSettings(ModelSettings):
    """The settings of the `auto` model.

    Attributes:
        budget: Relative compute budget, which sets the base models, their member counts and the number of trials.
    """

    budget: Annotated[float, Field(gt=0, le=100)] = 1


class ModelConfig(NamedTuple):
    """What `fit_predictor` fits.

    Attributes:
        name: Name of the model in results.
        spec: The model and its hyperparameters. For `auto`, `list_model_specs` expands it once the cohort is known.
        search: The searches to run.
    """

    name: str
    spec: ModelSpec
    search: SearchOptions


def make_model_config(
    study: Study, model: str | None = None, *, label: str | None = None, **overrides: Any
) -> ModelConfig:
    """Build a model configuration from the [model] section of a study.

    Args:
        study: The study.
        model: Name of the model. The default is the study's, or else `auto`. A model other than the study's receives
            only the settings that all models share.
        label: Name of the model in results. The default is `model`.
        **overrides: Settings that replace those of the study.

    Returns:
        The validated configuration.

    Raises:
        ParameterError: If `model` is unknown.
        StudyError: If the study's model is unknown, or a setting is invalid.
    """
    settings = dict(study.model)
    study_model = str(settings.pop("name", None) or AUTO)
    model = model or study_model
    if model != AUTO and model not in MODELS:
        message = f"Unknown model '{model}'. {suggest_closest(model, [AUTO, *MODELS])}"
        raise StudyError(message, key="model.name") if model == study_model else ParameterError(message)
    if model != study_model:
        shared_keys = ModelSettings.model_fields | SearchOptions.model_fields
        settings = {key: value for key, value in settings.items() if key in shared_keys}
    settings |= overrides
    search: dict[str, Any] = {key: settings.pop(key) for key in ("tune", "subgroups", "related") if key in settings}
    if isinstance(settings.get("bin"), list):
        search["bins"] = settings.pop("bin")
    if model == AUTO:
        spec = ModelSpec(AUTO, parse_settings(AutoSettings, settings, f"[model] for '{AUTO}'"))
        search = {"subgroups": True, "related": True} | search
    else:
        spec = ModelSpec.from_settings(model, settings)
    return ModelConfig(label or model, spec, parse_settings(SearchOptions, search, "[model]"))


def disable_search(config: ModelConfig) -> ModelConfig:
    """Return `config` without any search, for a baseline or a published model that must be fitted as specified."""
    return config._replace(search=SearchOptions())


def describe_model(name: str) -> str:
    """Return a phrase that describes the model `name`, for the methods section of a report."""
    if name == AUTO:
        return "a stacked ensemble of trees, a linear model and networks, weighted on held-out training patients"
    return get_model_class(name).description
