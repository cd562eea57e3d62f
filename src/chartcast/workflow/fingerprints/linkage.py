"""Stepwise record linkage of an external cohort to stored fingerprints.

Keys are tested in strata, the most specific first. The matches of a stratum count only if they far exceed the number
expected by chance. So one match suffices for a detailed record, whereas an id with an age counts only if many agree.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from chartcast.workflow.dataset import Dataset
from chartcast.workflow.fingerprints.keys import (
    OUTCOME_KIND,
    CohortFingerprints,
    KeyKind,
    build_outcome_keys,
    combine_hashes,
    iterate_key_shards,
)

_SIGNIFICANCE_LEVEL = 1e-4
_SIGNIFICANCE_LEVEL_AFTER_LINK = 1e-2
"""Once the cohorts are known to overlap, a further match is less likely to be chance."""
_MIN_OBSERVED_TO_EXPECTED = 5
_MIN_LEVEL = -7
"""Keys that expect at most 10 to this power chance matches form one stratum."""
_MIN_ID_AGREEMENT = 0.1
"""Where equal ids denote the same patients, at least this fraction of them have an equal key."""
_MIN_OUTCOME_Z_SCORE = 5
_MIN_OUTCOME_AGREEMENT = 0.25
"""Sites assign ids in time order, so some equal ids of different patients also have equal dates and outcomes."""
_MIN_IDENTICAL_AGREEMENT = 0.95
_MAX_AMBIGUOUS_FRACTION = 0.5
_MAX_AMBIGUOUS_FRACTION_IF_RENUMBERED = 0.01
_KINDS_WITH_ID = {KeyKind.BASELINE: 100, KeyKind.VALUE_WINDOW: 1, KeyKind.STATIC: 1, KeyKind.BIRTH: 1}
"""With a factor on the chance of a match: sites assign ids in time order, so equal ids often have equal index dates."""


class Overlap(NamedTuple):
    """The result of `find_overlap`.

    Attributes:
        is_linked: Whether each row of the cohort belongs to a fingerprinted person, shape (row_count,).
        is_conclusive: False if the other records are too coarse to tell from those of fingerprinted patients.
    """

    is_linked: np.ndarray
    is_conclusive: bool


class _MatchRule(NamedTuple):
    """Requires equal keys of `kind`, and equal values of the column `identifier` unless it is None."""

    kind: KeyKind
    identifier: str | None

    def build_keys(self, keys: pl.DataFrame) -> pl.DataFrame:
        if self.identifier is None:
            return keys
        return keys.with_columns(key=combine_hashes(keys["key"].to_numpy(), keys[self.identifier].to_numpy()))


class _Stratum(NamedTuple):
    """The stored keys of one rule that expect about 10 ** `level` chance matches each, and the external matches."""

    rule: _MatchRule
    level: int
    stored: pl.DataFrame
    matches: pl.DataFrame


def find_overlap(fingerprints: CohortFingerprints, dataset: Dataset) -> Overlap:
    """Find the persons in the cohort of `dataset` who have one of `fingerprints`."""
    linked_persons, linked_groups = pl.Series(dtype=pl.UInt64), pl.Series(dtype=pl.Int64)
    linked_by_id_count, strata = 0, list(_build_strata(fingerprints, dataset))
    for stratum in sorted(strata, key=lambda stratum: (stratum.rule.identifier is None, stratum.level)):
        stored, matches = _select_unlinked(stratum, linked_persons, linked_groups)
        significance_level = _SIGNIFICANCE_LEVEL_AFTER_LINK if len(linked_persons) else _SIGNIFICANCE_LEVEL
        if _exceeds_chance(stratum, stored, matches, significance_level):
            matched_persons = stored.join(matches, on="key", how="semi")["person"].unique()
            linked_persons = pl.concat([linked_persons, matched_persons])
            linked_groups = pl.concat([linked_groups, matches["group"].unique()])
            linked_by_id_count += len(matched_persons) if stratum.rule.identifier else 0

    # Recoded or rounded inputs defeat every key of a record, but leave its id and outcome.
    pairs = _pair_by_id(fingerprints, dataset).filter(~pl.col("group").is_in(linked_groups.implode()))
    has_same_ids = _has_equal_outcomes(pairs)
    if has_same_ids and _is_identical(pairs):
        linked_groups, has_same_ids = pl.concat([linked_groups, pairs["group"].unique()]), False

    ambiguous_count = sum(
        _select_unlinked(stratum, linked_persons, linked_groups)[1]["group"].n_unique()
        for stratum in strata
        if stratum.rule == _MatchRule(KeyKind.BASELINE, None)
    )
    is_renumbered = len(linked_persons) > 2 * linked_by_id_count
    max_fraction = _MAX_AMBIGUOUS_FRACTION_IF_RENUMBERED if is_renumbered else _MAX_AMBIGUOUS_FRACTION
    is_conclusive = not has_same_ids and ambiguous_count <= max_fraction * (dataset.person_count - len(linked_groups))
    return Overlap(np.isin(dataset.cohort["group"], linked_groups.to_numpy()), is_conclusive)


def _pair_by_id(fingerprints: CohortFingerprints, dataset: Dataset) -> pl.DataFrame:
    """Return `group`, whether the outcome `is_equal`, and the `probability` of that by chance, for each shared id."""
    stored = fingerprints.keys.filter(kind=OUTCOME_KIND)
    pairs = build_outcome_keys(dataset.cohort).join(stored, on="id")
    return pairs.select(pl.col("group").cast(pl.Int64), "probability", is_equal=pl.col("key") == pl.col("key_right"))


def _has_equal_outcomes(pairs: pl.DataFrame) -> bool:
    probability = pairs["probability"].to_numpy().astype(np.float64)
    standard_error = math.sqrt((probability * (1 - probability)).sum() + 1)
    equal_count = pairs["is_equal"].sum()
    is_significant = equal_count - probability.sum() > _MIN_OUTCOME_Z_SCORE * standard_error
    return bool(is_significant and equal_count >= _MIN_OUTCOME_AGREEMENT * pairs.height)


def _is_identical(pairs: pl.DataFrame) -> bool:
    """Return whether nearly all outcomes are equal, and too varied for two exports to agree by being sorted alike."""
    agreement, chance = pairs.select(pl.col("is_equal", "probability").mean()).row(0)
    return bool(agreement >= _MIN_IDENTICAL_AGREEMENT and agreement >= _MIN_OBSERVED_TO_EXPECTED * chance)


def _build_strata(fingerprints: CohortFingerprints, dataset: Dataset) -> Iterator[_Stratum]:
    identifiers = ("id", "person") if dataset.study.validation.group else ("id",)
    rules = [_MatchRule(kind, None) for kind in KeyKind]
    rules += [_MatchRule(kind, identifier) for kind in _KINDS_WITH_ID for identifier in identifiers]
    stored_keys = {rule: rule.build_keys(fingerprints.keys.filter(kind=rule.kind.value)) for rule in rules}
    matches: dict[_MatchRule, list[pl.DataFrame]] = {rule: [] for rule in rules}
    key_counts: dict[KeyKind, list[pl.DataFrame]] = {kind: [] for kind in KeyKind}
    for shard in iterate_key_shards(dataset, dataset.cohort, fingerprints.variables):
        for kind, keys in shard.build_search_keys():
            key_counts[kind].append(keys.group_by("id", "person").len("key_count"))
            for rule in (rule for rule in rules if rule.kind is kind):
                matched_keys = rule.build_keys(keys).join(stored_keys[rule], on="key", how="semi")
                matches[rule].append(matched_keys.select(pl.col("group").cast(pl.Int64), "key").unique())

    for rule, stored in stored_keys.items():
        counts, rule_matches = pl.concat(key_counts[rule.kind]), pl.concat(matches[rule])
        if rule.identifier:
            compared = stored.join(counts.group_by(rule.identifier).agg(pl.col("key_count").sum()), on=rule.identifier)
        else:
            compared = stored.with_columns(key_count=counts["key_count"].cast(pl.Float64).sum())
        expected = pl.col("probability").cast(pl.Float64) * pl.col("key_count")
        expected *= _KINDS_WITH_ID[rule.kind] if rule.identifier else 1
        level = expected.log10().ceil().clip(_MIN_LEVEL, 1).cast(pl.Int8)
        compared = compared.select("person", "key", expected=expected, level=level)
        for (stratum_level,), stratum_keys in compared.partition_by("level", as_dict=True).items():
            yield _Stratum(rule, stratum_level, stratum_keys, rule_matches)


def _select_unlinked(
    stratum: _Stratum, linked_persons: pl.Series, linked_groups: pl.Series
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the stored keys and their matches, without the persons that an earlier stratum linked."""
    stored = stratum.stored.filter(~pl.col("person").is_in(linked_persons.implode()))
    matches = stratum.matches.join(stored, on="key", how="semi")
    return stored, matches.filter(~pl.col("group").is_in(linked_groups.implode()))


def _exceeds_chance(stratum: _Stratum, stored: pl.DataFrame, matches: pl.DataFrame, significance_level: float) -> bool:
    observed = min(matches["group"].n_unique(), matches["key"].n_unique())
    expected = float(stored["expected"].sum())
    if not observed or observed < _MIN_OBSERVED_TO_EXPECTED * expected:
        return False
    relies_on_id = stratum.rule.identifier and stratum.level > _MIN_LEVEL
    if relies_on_id and observed < _MIN_ID_AGREEMENT * stored["person"].n_unique():
        return False
    # An upper bound of the Poisson tail probability: expected ** observed / observed!
    return observed * math.log(expected) - math.lgamma(observed + 1) < math.log(significance_level)
