"""Replications of the two papers' experiments, which use the papers' inputs. chartcast's defaults are separate runs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from chartcast.core.cohort import Cohort
from chartcast.core.diagnostics import Parameter
from chartcast.core.errors import ParameterError, suggest_closest
from chartcast.core.study import Study
from chartcast.core.time import SECOND, format_duration
from chartcast.features.alignment import align_dtw
from chartcast.features.cutoffs import get_cutoffs
from chartcast.features.time_bins import TimeBins
from chartcast.workflow.baselines import CARRIED_FORWARD_NAME, PREVALENCE_NAME
from chartcast.workflow.metric_tables import MetricRow, MetricTables
from chartcast.workflow.metric_tables.rows import flatten_difference
from chartcast.workflow.model_config import ModelConfig, disable_search, make_model_config

PAPER_FOLD_COUNTS = {"hybrid": 2, "time-lstm": 10}
_SINGLE_MEMBER: dict[str, Any] = {"members": 1}  # the papers do not ensemble networks

type _ModelsByLabel = dict[str, tuple[str, dict[str, Any]]]


class Claim(NamedTuple):
    """A paper's claim: its `text`, and `pairs` of run names in which the first should outperform the second."""

    text: str
    pairs: list[tuple[str, str]]


class RocPanel(NamedTuple):
    """A figure of ROC curves: a stable `id` for its file name, a `title`, and the `run_names` that it shows."""

    id: str
    title: str
    run_names: list[str]


@dataclass(frozen=True)
class Suite:
    """One paper's experiment.

    Attributes:
        configs: The models. The paper's proposed model is first, and is the reference for the others.
        claims: The paper's claims.
        panels: The ROC figures.
        note: A sentence for the report about the models.
        uses_alignment: Whether the paper aligns series by dynamic time warping (DTW).
    """

    configs: list[ModelConfig]
    claims: list[Claim]
    panels: list[RocPanel]
    note: str
    uses_alignment: bool = False

    def evaluate_claims(self, tables: MetricTables) -> list[MetricRow]:
        """Test each pair of each claim by its paired difference in AUROC.

        Args:
            tables: The evaluation of `configs`. Its first summary output is used.

        Returns:
            `claim`, `first`, `second` and the `auroc_difference` columns, for each pair of which neither was skipped.
        """
        runs, output = {run.name: run for run in tables.evaluation.runs}, tables.summary_outputs[0]
        return [
            {"claim": claim.text, "first": first, "second": second}
            | flatten_difference("auroc", tables.compute_difference(runs[first], runs[second], output))
            for claim in self.claims
            for first, second in claim.pairs
            if first in runs and second in runs
        ]


def get_paper_fold_count(suite: str) -> int:
    """Return the number of folds in the paper of `suite`, or raise `ParameterError` if there is no such suite."""
    if suite not in PAPER_FOLD_COUNTS:
        suggestion = suggest_closest(suite, PAPER_FOLD_COUNTS)
        raise ParameterError(t"{Parameter('suite')} is '{suite}', which is not a known suite. {suggestion}")
    return PAPER_FOLD_COUNTS[suite]


def make_suite(name: str, study: Study, cohort: Cohort) -> Suite:
    """Return the suite `name` for `study`, with bin widths fitted to the training `cohort`."""
    if name == "hybrid":
        return _make_hybrid_suite(study, _fit_time_bins(study, cohort))
    return _make_time_lstm_suite(study)


def build_alignment_example() -> dict[str, pl.DataFrame]:
    """Align a synthetic series by DTW, since a report must hold no patient's data.

    Returns:
        `bin` (from 1) and `value` of the "template", the "measured" series and the "aligned" series.
    """
    bins = np.arange(20)
    template = -np.exp(-(((bins - 12) / 3) ** 2)) + 0.02 * bins
    is_measured = np.isin(bins, [0, 2, 3, 5, 6, 7, 9, 10, 13])
    measured = np.where(is_measured, -1.25 * np.exp(-(((bins - 6) / 2.5) ** 2)) + 0.03 * bins, np.nan)
    aligned = align_dtw(measured[None, :, None], template[None])[0, :, 0]
    series = {"template": template, "measured": measured, "aligned": aligned}
    return {name: pl.DataFrame({"bin": bins + 1, "value": values}).drop_nans() for name, values in series.items()}


def _fit_time_bins(study: Study, cohort: Cohort) -> TimeBins:
    sample = cohort.load_sample()
    return TimeBins.fit(sample, get_cutoffs(sample), make_model_config(study, "logistic").spec.settings.bin)


def _make_hybrid_suite(study: Study, time_bins: TimeBins) -> Suite:
    fine, coarse = (f"{time_bins.width * factor // SECOND}s" for factor in (1, 2))
    network = _SINGLE_MEMBER | {key: value for key, value in study.model.items() if key == "schedule"}
    paper = {"static": "III", "align": True, **network}
    models: _ModelsByLabel = {
        (hybrid := "Hybrid, Frequency-I"): ("hybrid", paper | {"bin": fine}),
        (hybrid_coarse := "Hybrid, Frequency-II"): ("hybrid", paper | {"bin": coarse}),
        (unaligned := "Hybrid without alignment"): ("hybrid", paper | {"bin": fine, "align": False}),
        (static_1 := "ResNet, Static-I"): ("resnet", network | {"static": "I", "bin": fine}),
        (static_2 := "ResNet, Static-II"): ("resnet", network | {"static": "II", "bin": fine}),
        (resnet := "ResNet, Static-III, Frequency-I"): ("resnet", network | {"static": "III", "bin": fine}),
        (resnet_coarse := "ResNet, Static-III, Frequency-II"): ("resnet", network | {"static": "III", "bin": coarse}),
        (lstm := "LSTM, Frequency-I"): ("lstm", network | {"bin": fine, "align": True}),
        (lstm_coarse := "LSTM, Frequency-II"): ("lstm", network | {"bin": coarse, "align": True}),
        (logistic := "Logistic regression, Frequency-II"): ("logistic", {"inputs": "grid", "bin": coarse}),
        (forest := "Random forest, Frequency-II"): ("forest", {"inputs": "grid", "bin": coarse}),
        (gru_concat := "GRU with concatenation"): ("gru-concat", _SINGLE_MEMBER | {"bin": fine}),
        (lstm_concat := "LSTM with concatenation"): ("lstm-concat", _SINGLE_MEMBER | {"bin": fine}),
        (default := "hybrid (chartcast's defaults)"): ("hybrid", {}),
        (trees := "trees (chartcast's defaults)"): ("trees", {}),
    }
    claims = [
        Claim("Means help", [(static_2, static_1)]),
        Claim("Missing flags help", [(resnet, static_2)]),
        Claim("Finer bins help", [(resnet, resnet_coarse), (lstm, lstm_coarse), (hybrid, hybrid_coarse)]),
        Claim("The LSTM beats logistic regression and the forest", [(lstm_coarse, logistic), (lstm_coarse, forest)]),
        Claim("Fusion beats each branch", [(hybrid, resnet), (hybrid, lstm)]),
        Claim("Fusion beats concatenation", [(hybrid, gru_concat), (hybrid, lstm_concat)]),
        Claim("Alignment helps", [(hybrid, unaligned)]),
    ]
    panels = [
        RocPanel("resnet-by-static-view", "ResNet by static feature set", [static_1, static_2, resnet, resnet_coarse]),
        RocPanel("lstm-by-frequency", "LSTM by frequency", [lstm, lstm_coarse]),
        RocPanel("lstm-and-classical-models", "LSTM and classical models", [lstm_coarse, logistic, forest]),
        RocPanel("fusion-at-frequency-ii", "Fusion at Frequency-II", [hybrid_coarse, resnet_coarse, lstm_coarse]),
        RocPanel("fusion-at-frequency-i", "Fusion at Frequency-I", [hybrid, resnet, lstm, unaligned]),
        RocPanel(
            "fusion-and-concatenation", "Fusion and concatenation", [hybrid, gru_concat, lstm_concat, default, trees]
        ),
    ]
    fine_width, coarse_width = format_duration(time_bins.width), format_duration(2 * time_bins.width)
    note = f"Frequency-I has bins of {fine_width}, and Frequency-II of {coarse_width}."
    return Suite(_make_configs(study, models), claims, panels, note, uses_alignment=True)


def _make_time_lstm_suite(study: Study) -> Suite:
    paper = {"earlier_diagnoses": False, "inputs": "paper", "gap": "gate", "pooling": "last", "alpha": 0.5}
    paper |= _SINGLE_MEMBER
    models: _ModelsByLabel = {
        (repeated := "T-LSTM-TR"): ("time-lstm", paper),
        (pooled := "T-LSTM-MP"): ("time-lstm", paper | {"pooling": "mean"}),
        (plain := "LSTM"): ("time-lstm", paper | {"gap": "none", "alpha": 0}),
        (no_gate := "LSTM with the repeated loss"): ("time-lstm", paper | {"gap": "none"}),
        (gap_input := "LSTM with the gap as an input"): ("time-lstm", paper | {"gap": "input"}),
        (default := "time-lstm (chartcast's defaults)"): ("time-lstm", {}),
        (trees := "trees (chartcast's defaults)"): ("trees", {}),
    }
    claims = [
        Claim("T-LSTM-TR beats the plain LSTM", [(repeated, plain)]),
        Claim("The gate helps", [(repeated, no_gate)]),
        Claim("The gate beats the gap as an input", [(repeated, gap_input)]),
        Claim("The repeated loss beats pooling", [(repeated, pooled)]),
    ]
    baselines = [CARRIED_FORWARD_NAME, PREVALENCE_NAME]
    panels = [
        RocPanel("the-paper-s-models", "The paper's models", [repeated, pooled, plain]),
        RocPanel("isolating-the-gate", "Ablation of the time gate", [repeated, no_gate, gap_input]),
        RocPanel("with-earlier-diagnoses", "With earlier diagnoses", [repeated, default, trees, *baselines]),
    ]
    return Suite(_make_configs(study, models), claims, panels, "The paper's models do not use earlier diagnoses.")


def _make_configs(study: Study, models: _ModelsByLabel) -> list[ModelConfig]:
    return [
        disable_search(make_model_config(study, model, label=label, **settings))
        for label, (model, settings) in models.items()
    ]
