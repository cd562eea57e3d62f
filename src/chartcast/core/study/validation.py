"""The [validation] section of a study."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from chartcast.core.study.settings import ColumnRef, InvalidKeyError, PositiveDuration, Settings, Text, Texts


class ValidationConfig(Settings):
    """How patients are held out for testing. At most one of `holdout`, `split`, `cut` and `site` is set.

    Attributes:
        folds: Number of cross-validation folds, or 0 to fit without validation.
        holdout: Fraction of patients in a random test set.
        split: Column that assigns patients to folds or to the test set.
        test: Values of `split` that mark the test set.
        cut: Time that separates training from test data in temporal validation.
        site: Column for leave-one-site-out validation.
        group: Column that identifies the person, where one person can have several patient ids.
        subgroups: Columns by which performance is reported separately.
        resolution: Bin widths for the time resolution ablation.
        thresholds: Threshold probabilities at which sensitivity and predictive values are reported.
    """

    folds: Annotated[int, Field(ge=0, le=100)] = 5
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = None
    split: ColumnRef | None = None
    test: Texts = Field(default=(), repr=False)
    cut: Text | None = None
    site: ColumnRef | None = None
    group: ColumnRef | None = None
    subgroups: tuple[ColumnRef, ...] = ()
    resolution: tuple[PositiveDuration, ...] = ()
    thresholds: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = ()

    @model_validator(mode="after")
    def _check_scheme(self) -> Self:
        scheme_keys = [key for key in ("holdout", "split", "cut", "site") if getattr(self, key) is not None]
        if len(scheme_keys) > 1:
            raise ValueError(f"set only one of 'holdout', 'split', 'cut' and 'site', got {scheme_keys}")
        if self.test and not self.split:
            raise InvalidKeyError("split", "'test' lists values of the 'split' column, so it requires 'split'")
        if self.folds == 1:
            raise InvalidKeyError("folds", "'folds' must be at least 2, or 0 to fit without validation, got 1")
        return self
