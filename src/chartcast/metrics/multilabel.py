"""Metrics of multilabel predictions."""

import numpy as np

from chartcast.metrics.confidence_intervals import Estimate, bootstrap_metrics, choose_replicate_count
from chartcast.metrics.discrimination import Ranking

AREA_METRICS = ("micro_auroc", "micro_auprc", "macro_auroc", "macro_auprc")
TOP_K_METRICS = ("precision", "recall", "f1")


def compute_multilabel_metrics(
    labels: np.ndarray,
    risks: np.ndarray,
    person: np.ndarray,
    top_k: int,
    mask: np.ndarray | None = None,
    weight: np.ndarray | None = None,
) -> dict[str, Estimate]:
    """Compute micro- and macro-averaged AUROC and AUPRC, and micro-averaged precision, recall and F1 at k.

    A macro average excludes labels that have only one class.

    Args:
        labels: Boolean observed labels, shape (row_count, label_count).
        risks: Predicted probabilities, with the shape of `labels`.
        person: Person index, the unit of the cluster bootstrap, shape (row_count,).
        top_k: Number of highest-risk labels of each row that count as predicted.
        mask: True for the (row, label) pairs to evaluate, among which the top labels are chosen. The default is all.
        weight: Sampling weight of each row, shape (row_count,). The default is 1.

    Returns:
        An estimate for each of `AREA_METRICS` and `TOP_K_METRICS`.
    """
    mask = np.ones(labels.shape, bool) if mask is None else mask
    micro_ranking = Ranking.from_scores(risks[mask], labels[mask], np.nonzero(mask)[0])
    label_rankings = [
        Ranking.from_scores(risk[row_mask], event[row_mask], np.flatnonzero(row_mask))
        for risk, event, row_mask in zip(risks.T, labels.T, mask.T, strict=True)
    ]
    ranks = np.argsort(np.argsort(np.where(mask, -risks, np.inf), axis=1, kind="stable"), axis=1)
    is_predicted = (ranks < top_k) & mask
    counted_cells = is_predicted & labels, is_predicted, labels & mask
    row_counts = np.array([cells.sum(axis=1) for cells in counted_cells], np.float64)

    def compute_metrics(bootstrap_weights: np.ndarray) -> list[float]:
        weights = bootstrap_weights if weight is None else bootstrap_weights * weight
        label_areas = np.array([ranking.compute_areas(weights) for ranking in label_rankings])
        macro_areas = np.nansum(label_areas, axis=0) / np.isfinite(label_areas).sum(axis=0)
        true_positives, predicted_positives, actual_positives = row_counts @ weights
        precision, recall = true_positives / predicted_positives, true_positives / actual_positives
        f1 = 2 * true_positives / (predicted_positives + actual_positives)
        return [*micro_ranking.compute_areas(weights), *macro_areas, precision, recall, f1]

    replicate_count = choose_replicate_count(labels.size) if len(labels) else 0
    return bootstrap_metrics(AREA_METRICS + TOP_K_METRICS, compute_metrics, person, replicate_count)
