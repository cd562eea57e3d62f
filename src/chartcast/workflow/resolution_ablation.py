"""Ablations of temporal resolution: wider time bins and, separately, fewer measurements."""

from chartcast.core.study import Study
from chartcast.models import get_model_class
from chartcast.workflow.evaluation import RunConfig, RunKind
from chartcast.workflow.model_config import AUTO, ModelConfig, disable_search, make_model_config


def list_resolution_configs(study: Study, main_config: ModelConfig) -> list[RunConfig]:
    """List the runs that `validation.resolution` requests. Each is trained from scratch.

    Args:
        study: The study.
        main_config: The model to ablate. `auto` is replaced by faster models, and a tabular model reads the time grid
            in the bin width ablation.

    Returns:
        One run for each bin width, one with all measurements, and one for each downsampling interval. Empty if the
        study requests none.
    """
    widths, model = study.validation.resolution, main_config.spec.name
    if not widths:
        return []
    binned_model, downsampled_model = ("lstm-concat", "trees") if model == AUTO else (model, model)
    grid_settings = get_model_class(binned_model).grid_settings
    binned = [
        make_model_config(study, binned_model, label=f"bins of {width}", bin=width, **grid_settings) for width in widths
    ]
    downsampled = [make_model_config(study, downsampled_model, label="every measurement")]
    downsampled += [
        make_model_config(study, downsampled_model, label=f"one measurement every {width}", thin=width)
        for width in widths
    ]
    configs_by_kind = {RunKind.BIN_WIDTH_ABLATION: binned, RunKind.DOWNSAMPLING_ABLATION: downsampled}
    return [RunConfig(disable_search(config), kind) for kind, configs in configs_by_kind.items() for config in configs]
