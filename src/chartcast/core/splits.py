"""Stratified group k-fold assignment and seed derivation."""

import numpy as np


def assign_folds(group: np.ndarray, has_event: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Assign groups to folds at random, stratified by whether the group has an event (stratified group k-fold).

    Args:
        group: Group of each row, such as its person or site, shape (row_count,). A group is never split.
        has_event: True for rows with an event, shape (row_count,).
        fold_count: Number of folds.
        seed: Seed of the random assignment.

    Returns:
        The fold of each row, from 0, shape (row_count,).
    """
    groups, group_index = np.unique(group, return_inverse=True)
    group_has_event = np.bincount(group_index, has_event) > 0
    order = np.lexsort((np.random.default_rng(seed).random(len(groups)), ~group_has_event))
    group_fold = np.empty(len(groups), np.int64)
    group_fold[order] = np.arange(len(groups)) % fold_count
    return group_fold[group_index]


def spawn_seed(seed: int, *job_key: int) -> int:
    """Return a 31-bit seed derived from `seed` for the job that `job_key` identifies, whatever order jobs run in."""
    return int(np.random.SeedSequence([seed, *job_key]).generate_state(1)[0] >> 1)
