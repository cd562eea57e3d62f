"""Model inputs: feature matrices, their column metadata, and the settings that request a feature set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field
from scipy import sparse

from chartcast.core.study import PositiveDuration, Settings
from chartcast.core.targets import Targets

type TableKind = Literal["none", "I", "II", "III", "summaries", "grid"]
type StepInputs = Literal["levels", "timed", "paper"]


class FeatureOptions(Settings):
    """The feature settings that every model accepts. The field names are study keys under [model].

    Attributes:
        bin: Width of a time bin. None selects a width from the data.
        thin: Downsampling interval: the minimum time between two retained measurements of one variable.
        text: Whether to use free text. With None, `auto` tests it and other models use it.
        max_words: Maximum number of unigrams and bigrams in the vocabulary.
        earlier_diagnoses: Whether the diagnoses of earlier visits are inputs. "labels" keeps only the predicted ones.
        max_codes: Maximum number of codes and categories in the vocabulary.
        max_numbers: Maximum number of numeric variables in the vocabulary.
    """

    bin: PositiveDuration | None = None
    thin: PositiveDuration | None = None
    text: bool | None = None
    max_words: Annotated[int, Field(ge=0, le=50_000)] = 1000
    earlier_diagnoses: bool | Literal["labels"] = True
    max_codes: Annotated[int, Field(ge=0, le=50_000)] = 500
    max_numbers: Annotated[int, Field(ge=0, le=5_000)] = 200


class FeatureSet(FeatureOptions):
    """The representations of the history that a model needs. Models with equal feature sets share their features.

    Attributes:
        table: Kind of tabular features. "I", "II" and "III" are the static feature sets of Tan et al. (2018).
        has_hinge_features: Whether to add each level's absolute deviation from the median, because both high and low
            values of a clinical measurement can raise the risk.
        series: How empty bins of the regular grid are imputed: by DTW alignment or by forward fill.
        sequence: Which aggregates each step of the sequence holds.
        max_steps: Maximum number of visits or bins in a sequence. None selects the default.
    """

    table: TableKind = "none"
    has_hinge_features: bool = False
    series: Literal["none", "aligned", "filled"] = "none"
    sequence: StepInputs | Literal["none"] = "none"
    max_steps: Annotated[int, Field(ge=1, le=1000)] | None = None


class ColumnStatistic(Enum):
    """What a feature column computes from its variable."""

    # Aggregates of a numeric variable in a window
    COUNT = auto()
    SUM = auto()
    MEAN = auto()
    MIN = auto()
    MAX = auto()
    FIRST = auto()
    LAST = auto()
    CHANGE = auto()
    SD = auto()
    SLOPE = auto()
    DAYS_SINCE_LAST = auto()
    # Aggregates of a code
    IS_PRESENT = auto()
    LOG_COUNT = auto()
    RECENCY = auto()
    DURATION = auto()
    IS_NEW = auto()
    # Cells of the regular grid
    ALIGNED_MEAN = auto()
    IS_MEASURED = auto()
    IS_MISSING = auto()
    # A context feature, such as age
    VALUE = auto()


class FeatureColumn(NamedTuple):
    """The metadata of one feature.

    Attributes:
        variable: Name of the variable or of the context feature.
        statistic: What the column computes from the variable.
        window: Description of the time window. Empty for the full history.
        is_hinge: Whether the column is the absolute deviation of `statistic` from its training median.
    """

    variable: str
    statistic: ColumnStatistic
    window: str = ""
    is_hinge: bool = False

    @property
    def source_variable(self) -> str:
        """The variable without its category level: `patients.sex` for `patients.sex=f`."""
        return self.variable.partition("=")[0]


@dataclass(frozen=True)
class Matrix:
    """A design matrix whose dense numeric columns precede its sparse code columns.

    Attributes:
        numbers: Scaled values, NaN where missing, shape (row_count, numeric_column_count).
        codes: Code features, shape (row_count, code_column_count).
    """

    numbers: np.ndarray
    codes: sparse.csr_array

    @property
    def width(self) -> int:
        """The total number of columns."""
        return self.numbers.shape[1] + self.codes.shape[1]

    def __getitem__(self, rows: np.ndarray) -> Matrix:
        return Matrix(self.numbers[rows], self.codes[rows])

    def to_dense(self) -> np.ndarray:
        """Return all columns as one array of shape (row_count, width), with NaN where a number is missing."""
        return np.hstack([self.numbers, self.codes.toarray()])

    def fill_missing(self) -> Matrix:
        """Return a copy in which missing numbers are imputed with the median, which is zero after scaling."""
        return Matrix(np.where(np.isnan(self.numbers), 0, self.numbers), self.codes)

    def to_filled_dense(self) -> np.ndarray:
        """Return all columns as one array of shape (row_count, width), with missing numbers imputed."""
        return self.fill_missing().to_dense()

    def multiply(self, weights: np.ndarray) -> np.ndarray:
        """Return the matrix product with `weights`, whose first axis has length `width`."""
        numeric_column_count = self.numbers.shape[1]
        return self.numbers @ weights[:numeric_column_count] + self.codes @ weights[numeric_column_count:]

    def multiply_transposed(self, row_values: np.ndarray) -> np.ndarray:
        """Return the product of the transpose with `row_values` of shape (row_count, k), as shape (width, k)."""
        return np.vstack([self.numbers.T @ row_values, self.codes.T @ row_values])

    def sum_squares(self) -> np.ndarray:
        """Return each column's sum of squares, shape (width,)."""
        return np.append(np.einsum("rc,rc->c", self.numbers, self.numbers), self.codes.power(2).sum(axis=0))

    @staticmethod
    def stack(matrices: Sequence[Matrix]) -> Matrix:
        """Return the rows of `matrices`, concatenated in order."""
        numbers = np.vstack([matrix.numbers for matrix in matrices])
        return Matrix(numbers, sparse.vstack([matrix.codes for matrix in matrices], format="csr"))

    @staticmethod
    def create_empty(row_count: int) -> Matrix:
        """Return a matrix with `row_count` rows and no columns."""
        return Matrix(np.empty((row_count, 0), np.float32), sparse.csr_array((row_count, 0), dtype=np.float32))


@dataclass(frozen=True)
class Features:
    """Three representations of the same history: a table, a regular series and a sequence of steps.

    A representation that the feature set does not request is empty.

    Attributes:
        table: Tabular features, one row for each cohort row.
        series: Regular grid, oldest bin first, shape (row_count, bin_count, channel_count).
        steps: One row for each visit or bin, shared by all cohort rows whose sequences contain it.
        sequence: Indices into `steps`, oldest first and right-padded with -1, shape (row_count, step_count).
        gaps: Time since the previous step, shape (row_count, step_count). The unit is a day, or less where the history
            is shorter than a year.
        stride: Every `stride`-th step, from the first, is a visit. A step in between holds only the events that became
            known when the preceding visit ended.
    """

    table: Matrix
    series: np.ndarray
    steps: Matrix
    sequence: np.ndarray
    gaps: np.ndarray
    stride: int = 1

    @classmethod
    def from_table(cls, table: Matrix) -> Self:
        """Return features that hold `table`, an empty series and an empty sequence."""
        row_count = len(table.numbers)
        series, sequence = np.empty((row_count, 0, 0), np.float32), np.empty((row_count, 0), np.int64)
        return cls(table, series, Matrix.create_empty(0), sequence, np.empty((row_count, 0), np.float32))

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(
            self, table=self.table[rows], series=self.series[rows], sequence=self.sequence[rows], gaps=self.gaps[rows]
        )

    def unshare_steps(self) -> Self:
        """Return equivalent features in which each row of `steps` is referenced exactly once."""
        is_valid = self.sequence >= 0
        sequence = np.where(is_valid, np.cumsum(is_valid).reshape(is_valid.shape) - 1, -1)
        return replace(self, steps=self.steps[self.sequence[is_valid]], sequence=sequence)

    @staticmethod
    def stack(batches: Sequence[Features]) -> Features:
        """Return the rows of `batches`, concatenated in order."""
        step_offsets = np.cumsum([0, *(len(batch.steps.numbers) for batch in batches[:-1])])
        sequences = [
            np.where(batch.sequence < 0, -1, batch.sequence + offset)
            for batch, offset in zip(batches, step_offsets, strict=True)
        ]
        return Features(
            Matrix.stack([batch.table for batch in batches]),
            np.concatenate([batch.series for batch in batches]),
            Matrix.stack([batch.steps for batch in batches]),
            np.vstack(sequences),
            np.vstack([batch.gaps for batch in batches]),
            batches[0].stride,
        )


@dataclass(frozen=True)
class Examples:
    """Features with their targets, in memory.

    Attributes:
        features: Inputs of each row.
        targets: Targets of each row.
        person: Person index, equal for all rows of one person, shape (row_count,).
    """

    features: Features
    targets: Targets
    person: np.ndarray

    def __len__(self) -> int:
        return len(self.person)

    def __getitem__(self, rows: np.ndarray) -> Examples:
        return Examples(self.features[rows], self.targets[rows], self.person[rows])
