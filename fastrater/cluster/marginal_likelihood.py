"""The marginal likelihood of sharded ratings: each pass runs on every shard, and the results are summed.

The optimizer holds all values except the abilities. Of the blocks that are nested in persons, a shard receives and
returns only its own persons' rows.
"""

from collections.abc import Mapping

import numpy as np

from fastrater.inference.initialization import compute_moment_estimates
from fastrater.inference.marginal_map.likelihood import AbilitySums, MarginalLikelihood
from fastrater.model.data import ModelData
from fastrater.model.shards import PersonRows, concatenate_parts, get_shards, split_by_person
from fastrater.model.terms import Term

type PersonValues = Mapping[Term, np.ndarray | PersonRows]  # the rows of each block that is nested in persons
type SplitValues = tuple[np.ndarray, PersonValues]  # the values that all shards share, and the persons'


class ShardedMarginalLikelihood(MarginalLikelihood):
    """The coordinator's evaluator. It delegates every pass to the shards, which hold the abilities' posteriors."""

    def __init__(self, model_data: ModelData) -> None:
        super().__init__(model_data)
        self.shards = get_shards(model_data).map(_ShardLikelihood)
        self._last_ability_sums = AbilitySums(0, 0, 0)
        self._sent_location_variance = self.location_variance

    def initialize_parameters(self) -> np.ndarray:
        parameters = compute_moment_estimates(self.model_data)
        abilities = parameters[self.model_data.layout.latent_slice]
        self.shards.update(_ShardLikelihood.set_abilities, PersonRows(abilities))
        return parameters

    def increase_quadrature_order(self) -> None:
        self.shards.update(MarginalLikelihood.increase_quadrature_order)

    def evaluate_likelihood(self, values: np.ndarray, person_sd: float, select_rules: bool) -> tuple[float, np.ndarray]:
        if not np.array_equal(self.location_variance, self._sent_location_variance):
            self.shards.update(
                _ShardLikelihood.set_location_variance, *split_by_person(self.model_data, self.location_variance)
            )
            self._sent_location_variance = self.location_variance.copy()
        split_values = split_by_person(self.model_data, values.astype(np.float32))
        log_likelihood, gradient, self._last_ability_sums = self.shards.update_reduce(
            _ShardLikelihood.evaluate_shard, *split_values, person_sd, select_rules
        )
        return log_likelihood, concatenate_parts(self.model_data.layout, *gradient)

    def compute_ability_sums(self) -> AbilitySums:
        """Return the sums that the last evaluation returned, which saves a round trip."""
        return self._last_ability_sums

    def get_ability_moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = self.shards.map_reduce(
            lambda shard: [PersonRows(moment) for moment in shard.get_ability_moments()]
        )
        return mean.rows, variance.rows

    def compute_subsample_information(
        self, included_mask: np.ndarray, dense_block_count: int, perturbation: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        split_perturbation = split_by_person(self.model_data, perturbation)
        dense, diagonal_blocks = self.shards.map_reduce(
            _ShardLikelihood.compute_shard_information,
            PersonRows(included_mask),
            dense_block_count,
            *split_perturbation,
        )
        return dense, concatenate_parts(self.model_data.layout, *diagonal_blocks)

    def compute_propagated_variance(
        self, dense_block_count: int, covariance: np.ndarray, diagonal_blocks: np.ndarray, origin_covariance: np.ndarray
    ) -> np.ndarray:
        split_blocks = split_by_person(self.model_data, diagonal_blocks, has_matrices=True)
        return self.shards.map_reduce(
            _ShardLikelihood.propagate_shard_variance, dense_block_count, covariance, *split_blocks, origin_covariance
        ).rows


class _ShardLikelihood(MarginalLikelihood):
    """A worker's evaluator for one shard. Its methods take and return values split into shared and persons' parts."""

    def __init__(self, model_data: ModelData) -> None:
        super().__init__(model_data)
        self.constants = (model_data, self.design)

    def set_abilities(self, abilities: np.ndarray) -> None:
        self.set_values(np.pad(abilities, (self.model_data.layout.structural_value_count, 0)), 1.0)

    def set_location_variance(self, shared: np.ndarray, person_values: PersonValues) -> None:
        self.location_variance = concatenate_parts(self.model_data.layout, shared, person_values)

    def evaluate_shard(
        self, shared: np.ndarray, person_values: PersonValues, person_sd: float, select_rules: bool
    ) -> tuple[float, SplitValues, AbilitySums]:
        values = concatenate_parts(self.model_data.layout, shared, person_values)
        log_likelihood, gradient = self.evaluate_likelihood(values, person_sd, select_rules)
        return log_likelihood, split_by_person(self.model_data, gradient), self.compute_ability_sums()

    def compute_shard_information(
        self, included_mask: np.ndarray, dense_block_count: int, shared: np.ndarray, person_values: PersonValues
    ) -> tuple[np.ndarray, SplitValues]:
        perturbation = concatenate_parts(self.model_data.layout, shared, person_values)
        dense, diagonal_blocks = self.compute_subsample_information(included_mask, dense_block_count, perturbation)
        return dense, split_by_person(self.model_data, diagonal_blocks, has_matrices=True)

    def propagate_shard_variance(
        self,
        dense_block_count: int,
        covariance: np.ndarray,
        shared: np.ndarray,
        person_values: PersonValues,
        origin_covariance: np.ndarray,
    ) -> PersonRows:
        diagonal_blocks = concatenate_parts(self.model_data.layout, shared, person_values)
        return PersonRows(
            self.compute_propagated_variance(dense_block_count, covariance, diagonal_blocks, origin_covariance)
        )
