"""Ridge logistic regression. The targets of one group share their coefficients and have separate intercepts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, override

import numpy as np
from pydantic import PositiveFloat

from chartcast.core.features import Examples, Features, FeatureSet, Matrix
from chartcast.core.glm import sigmoid
from chartcast.core.sharded_dataset import ShardedDataset
from chartcast.core.state import State
from chartcast.models.attribution import Attribution, BackgroundMeans, FeatureGroupIndex
from chartcast.models.base import LearningCurve, Model, ModelSettings, SearchRange
from chartcast.models.univariate_weights import compute_univariate_weights

_REGULARIZATION_PATH = 3.0 ** np.arange(8, -1, -1)


class LogisticSettings(ModelSettings):
    """Hyperparameters of `logistic`.

    Attributes:
        inputs: The kind of feature table.
        flexible: Add a hinge feature at the median of each measurement, and penalize informative columns less.
        penalty: The ridge penalty. By default it decreases along a regularization path while validation loss improves.
    """

    inputs: Literal["summaries", "grid", "I", "II", "III"] = "summaries"
    flexible: bool = False
    penalty: PositiveFloat | None = None

    @override
    def get_feature_set(self) -> FeatureSet:
        return self._make_feature_set(table=self.inputs, has_hinge_features=self.flexible)


@dataclass(frozen=True)
class Logistic(Model):
    """Ridge logistic regression, fitted by L-BFGS.

    Attributes:
        weights: Coefficients, shape (column_count, target_group_count).
        intercepts: Shape (target_count,).
        group_index: The target group of each target, shape (target_count,).
    """

    Settings = LogisticSettings
    description = "ridge logistic regression"
    grid_settings = {"inputs": "grid"}
    search_space = {"penalty": SearchRange(1.0, 1e4)}
    member_row_budget = 250_000
    is_single_threaded = True

    weights: np.ndarray
    intercepts: np.ndarray
    group_index: np.ndarray

    @classmethod
    @override
    def fit(cls, settings: LogisticSettings, train_set: ShardedDataset, validation_set: Examples, seed: int) -> Self:
        problem = _RidgeProblem.from_dataset(train_set)
        validation_table = validation_set.features.table.fill_missing()
        base_logits = train_set.targets.compute_base_logits()
        best = cls(np.zeros(problem.hessian_diagonal.shape), base_logits, train_set.targets.group_index)
        penalty_factors = compute_univariate_weights(train_set)[1][:, None] ** -2 if settings.flexible else 1
        losses: list[float] = []
        for penalty in [settings.penalty] if settings.penalty else _REGULARIZATION_PATH:
            model = cls(*problem.minimize_loss(best, penalty * penalty_factors, base_logits), best.group_index)
            losses.append(validation_set.targets.compute_mean_loss(model.compute_logits(validation_table)))
            if losses[-1] > min(losses):
                break
            best = model
        return replace(best, curves=[LearningCurve("regularization path", losses)])

    @staticmethod
    def fit_correction(logits: np.ndarray, train_set: Examples, penalty: float) -> Logistic:
        """Fit an additive correction to another model, by using its logits as an offset.

        Args:
            logits: The other model's logits for `train_set`, shape (row_count, target_count).
            train_set: The examples to learn from.
            penalty: The ridge penalty.

        Returns:
            A model whose output is to be added to the other model's logits.
        """
        problem = _RidgeProblem.from_dataset(ShardedDataset.from_examples(train_set), logits)
        group_index = train_set.targets.group_index
        zero_model = Logistic(np.zeros(problem.hessian_diagonal.shape), np.zeros(len(group_index)), group_index)
        return Logistic(*problem.minimize_loss(zero_model, penalty, zero_model.intercepts), group_index)

    @classmethod
    @override
    def merge_members(cls, models: Sequence[Self]) -> list[Self]:
        # The mean of linear models is a linear model.
        weights = np.mean([model.weights for model in models], 0)
        intercepts = np.mean([model.intercepts for model in models], 0)
        return [replace(models[0], weights=weights, intercepts=intercepts)]

    @override
    def predict(self, features: Features) -> np.ndarray:
        return self.compute_logits(features.table.fill_missing())

    def compute_logits(self, table: Matrix) -> np.ndarray:
        """Return the logits for `table`, which must have no missing values, shape (row_count, target_count)."""
        return table.multiply(self.weights)[:, self.group_index] + self.intercepts

    @override
    def compute_attributions(
        self, features: Features, background: BackgroundMeans, groups: FeatureGroupIndex
    ) -> Attribution:
        deviations, indicator = features.table.to_filled_dense() - background.table, groups.build_table_indicator()
        contributions = np.stack([(deviations * weights @ indicator).T for weights in self.weights.T], axis=-1)
        base_value = (background.table @ self.weights)[self.group_index] + self.intercepts
        return Attribution(np.tile(base_value, (len(features), 1)), contributions[..., self.group_index])

    @override
    def state(self) -> State:
        return State(arrays={"weights": self.weights, "intercepts": self.intercepts, "family": self.group_index})

    @classmethod
    @override
    def restore(cls, settings: LogisticSettings, state: State) -> Self:
        return cls(state.arrays["weights"], state.arrays["intercepts"], state.arrays["family"])


class _RidgeProblem(NamedTuple):
    """The penalized likelihood of one training set.

    Attributes:
        train_set: The examples, with missing values imputed.
        offset: Added to the logits, shape (row_count, target_count).
        variance: Bernoulli variance at the base rate times the mean weight, shape (target_count,).
        hessian_diagonal: For the weights, at the base rates, shape (column_count, target_group_count).
    """

    train_set: ShardedDataset
    offset: np.ndarray
    variance: np.ndarray
    hessian_diagonal: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: ShardedDataset, offset: np.ndarray | float = 0) -> Self:
        imputed = dataset.map_features(lambda features: Features.from_table(features.table.fill_missing()))
        targets, base_logits = dataset.targets, dataset.targets.compute_base_logits()
        variance = sigmoid(base_logits) * sigmoid(-base_logits) * targets.weight.mean(axis=0, dtype=np.float64)
        sum_of_squares = np.sum([shard.load_features().table.sum_squares() for shard in imputed.shards], axis=0)
        hessian_diagonal = np.outer(sum_of_squares, variance @ targets.group_indicator)
        return cls(imputed, np.broadcast_to(offset, targets.values.shape), variance, hessian_diagonal)

    def minimize_loss(
        self, warm_start: Logistic, penalty: np.ndarray | float, prior_intercepts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the optimal weights and intercepts. `penalty` is a scalar or has shape (column_count, 1)."""
        from scipy.optimize import minimize  # slow to import, and prediction does not need it

        # With a diagonal (Jacobi) preconditioner, L-BFGS converges in far fewer iterations.
        preconditioner = np.append(self.hessian_diagonal + penalty, self.variance * len(self.train_set) + 1) ** -0.5
        weight_count = warm_start.weights.size

        def unpack_parameters(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            parameters = point * preconditioner
            return parameters[:weight_count].reshape(warm_start.weights.shape), parameters[weight_count:]

        def compute_loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            weights, intercepts = unpack_parameters(point)
            # A weak Gaussian prior keeps the intercept of an interval without events finite.
            prior_gradient = (intercepts - prior_intercepts) / 100
            loss = (penalty * weights**2).sum() / 2 + 50 * prior_gradient @ prior_gradient
            gradient = np.append(penalty * weights, prior_gradient)
            model = Logistic(weights.astype(np.float32), intercepts, warm_start.group_index)
            for shard in self.train_set.shards:
                table, targets = shard.load_features().table, self.train_set.targets[shard.rows]
                logits = model.compute_logits(table) + self.offset[shard.rows]
                residuals = (sigmoid(logits) - targets.values) * targets.weight
                loss += targets.compute_row_losses(logits).sum()
                weight_gradient = table.multiply_transposed(residuals.astype(np.float32) @ targets.group_indicator)
                gradient += np.append(weight_gradient, residuals.sum(axis=0))
            return loss, gradient * preconditioner

        initial_point = np.append(warm_start.weights, warm_start.intercepts) / preconditioner
        options = {"maxiter": 100, "ftol": 1e-5}
        result = minimize(compute_loss_and_gradient, initial_point, jac=True, method="L-BFGS-B", options=options)
        return unpack_parameters(result.x)
