"""Mean-field variational inference for the low-rank models.

    location = ability + the other facets' measures + person factors @ item factors

Every value has an independent normal posterior, and every measure is added, whatever its sign in the model.
One iteration updates the persons, then the other facets, the priors and the link.

`run_variational_inference` iterates until a pass's predicted gain in log density is below a tolerance. On large data,
the early passes read nested, growing samples of persons, called stages (`StageSchedule`).
"""

from collections.abc import Callable
from functools import partial
from operator import call
from typing import NamedTuple

import numpy as np

from fastrater.families.lowrank.features import (
    ImplicitFeatures,
    PersonFeatures,
    RegressionFeatures,
    Whitening,
    compute_sample_gram,
    make_intercept_features,
    make_sample_mask,
)
from fastrater.families.lowrank.link import LocationDistribution, compute_link_basis, compute_link_step, initialize_link
from fastrater.families.lowrank.newton import AdaptiveDiagonalNewton, compute_trust_radius
from fastrater.families.lowrank.passes import ChunkedRatings, round_up_to_lanes
from fastrater.families.lowrank.persons import PassInputs, PassStatistics, PersonEstimates, PersonShard
from fastrater.families.lowrank.priors import Population, RegressionPrior
from fastrater.inference.result import ITERATION_LIMIT_MESSAGE, EstimationResult
from fastrater.model.shards import PersonRows, Shards
from fastrater.model.terms import UNPOOLED_SD
from fastrater.parallel import map_threads
from fastrater.progress import show_progress
from fastrater_kernels.lowrank.variational import (
    FIRST_STEP_GRADIENT,
    PREDICTED_GAIN,
    ElementPosteriors,
    VariationalSums,
)

# In units of `rating_variance`.
_MIN_MEASURE_PRIOR_VARIANCE = 1e-3
_INITIAL_LOW_RANK_VARIANCE = 0.3

_NEW_PERSON_CG_ITERATIONS = 2  # after a person's first pass, one conjugate gradient iteration per pass suffices

_STAGE_GROWTH_FACTOR = 4  # of the number of persons
# Lower bounds on the size of the first stage.
_MIN_STAGE_PERSONS = 2048
_MIN_STAGE_RATINGS = 500_000
_MIN_STAGE_RATINGS_PER_ITEM = 64

# Thresholds on a pass's predicted gain, in nats per rating.
_BURN_IN_TOLERANCE = 2e-2  # below it, burn-in ends and the factors' prior variances are estimated
_EARLY_STAGE_TOLERANCE = 5e-3
_TOLERANCES = (2e-5, 3e-4)  # of the last stage, for few and for many ratings

_MAX_PASSES = 500  # of the last stage, or of one factor
_MAX_EARLY_STAGE_PASSES = 15
_MIN_BURN_IN_PASSES = 3
_MAX_BURN_IN_PASSES = 10  # also the number of initial passes that rotate the factors

# In units of `rating_variance`. The early bound is higher, so that a factor that a sample misses can recover.
_MIN_FACTOR_VARIANCE = 1e-4
_MIN_EARLY_FACTOR_VARIANCE = 1e-3


class VariationalOptimizer:
    """The global state of variational inference. The persons' ratings and posteriors are in `person_shards`.

    Args:
        ratings: all the ratings. Only their sizes and counts are read, so the rows may be on a cluster.
        shards: the ratings, by shard of persons.
        pooled: if false, priors are fixed and wide, there is no implicit feedback, and estimates are points.

    Attributes:
        rating_variance: 1 / the Fisher information of one rating, the unit of variances and trust radii.
        rating_counts: [element], for each facet other than person.
        measures: the population of each facet other than person.
        free_mask: [factor], 1 for a factor that is being estimated and 0 for a fixed one.
        person_mean_squares: [factor], of the person factors over the ratings.
    """

    def __init__(
        self,
        ratings: ChunkedRatings,
        shards: Shards[ChunkedRatings],
        rank: int,
        schedule: StageSchedule,
        pooled: bool,
        rng: np.random.Generator,
    ) -> None:
        self.ratings = ratings
        self.rank = rank
        self.pooled = pooled
        self.rating_counts = [ratings.store.count_ratings(facet) for facet in ratings.facets]
        link = initialize_link(ratings.ratings_per_category, ratings.normal_link)
        self.link_parameters = link.parameters
        self.rating_variance = link.rating_variance
        width = round_up_to_lanes(rank)

        if pooled:
            measure_variance = np.array([self.rating_variance / 4])
            item_factor_variance = np.full(width, _INITIAL_LOW_RANK_VARIANCE * self.rating_variance / rank)
            svd_person_mask = schedule.sample_mask | (schedule.first_stage == 0)
            features = ImplicitFeatures.from_svd(ratings, shards, svd_person_mask, rng)
        else:
            measure_variance = np.array([UNPOOLED_SD**2 * (self.rating_variance if ratings.normal_link else 1)])
            item_factor_variance = np.ones(width)
            features = ImplicitFeatures.make_intercept_only(ratings, shards)
        self.feature_basis = features.basis

        sample_mask = PersonRows(schedule.sample_mask)
        whitening = Whitening.from_gram(*features.persons.map_reduce(_compute_person_gram, sample_mask))
        first_stage = PersonRows(schedule.first_stage)
        self.person_shards = features.persons.map(PersonShard, first_stage, sample_mask, whitening, width)
        self.person_shards.update(PersonShard.initialize_abilities, link.location, measure_variance[0])
        self.ability_prior = RegressionPrior(whitening, measure_variance, link.location)
        self.person_factor_prior = RegressionPrior(whitening, np.ones(width))

        raw_features = [features.items, *(make_intercept_features(len(counts)) for counts in self.rating_counts[1:])]
        self.measures = [
            Population.from_features(RegressionFeatures.from_facet(raw, counts, rng), measure_variance)
            for raw, counts in zip(raw_features, self.rating_counts, strict=True)
        ]
        self.item_factors = Population.from_features(self.measures[0].posterior.features, item_factor_variance)

        self.free_mask = np.zeros(width, np.float32)
        self.person_mean_squares = np.ones(width, np.float32)
        self._totals = np.zeros(FIRST_STEP_GRADIENT + len(self.link_parameters))  # of the last pass
        self._newton_solvers = [
            AdaptiveDiagonalNewton(len(counts), 1 if facet_index else 1 + width)
            for facet_index, counts in enumerate(self.rating_counts)
        ]

    def activate_factors(self, factors: range, rng: np.random.Generator) -> None:
        """Initialize these item factors at random, and fix all other factors."""
        self.free_mask[:] = np.isin(np.arange(len(self.free_mask)), factors)
        sd = np.sqrt(_INITIAL_LOW_RANK_VARIANCE * self.rating_variance / self.rank)
        noise = rng.standard_normal((self.ratings.item_count, len(factors))) * sd
        self.item_factors.posterior.mean[:, factors] = noise * (self.rating_counts[0] > 0)[:, None]

    def run_iteration(
        self, stage: int, *, has_new_persons: bool, min_factor_variance: float | None, rotate: bool
    ) -> float:
        """Update every parameter once, and return the predicted gain in log density per rating.

        Args:
            has_new_persons: whether this is some persons' first pass. If so, the link is not updated.
            min_factor_variance: the lower bound of an item factor's prior variance, in units of `rating_variance`.
                None holds those variances fixed.
            rotate: whether to rotate the factors to their principal axes.
        """
        trust_radius = compute_trust_radius(self.rating_variance)
        inputs = PassInputs(
            stage=stage,
            elements=self.collect_element_posteriors(),
            link_parameters=self.link_parameters,
            ability_coefficients=self.ability_prior.coefficients,
            ability_prior_variance=self.ability_prior.variance,
            factor_coefficients=self.person_factor_prior.coefficients,
            factor_prior_variance=self.person_factor_prior.variance,
            free_mask=self.free_mask,
            pooled=self.pooled,
            cg_iteration_count=_NEW_PERSON_CG_ITERATIONS if has_new_persons else 1,
            trust_radius=trust_radius,
        )
        statistics = self.person_shards.update_reduce(PersonShard.update_persons, inputs)
        self._totals = statistics.sums.totals
        person_moments = np.divide(*statistics.factor_moments)
        self.person_mean_squares = np.diag(person_moments).astype(np.float32)
        gain = self._totals[PREDICTED_GAIN] + self._update_elements(statistics.sums, trust_radius)

        self._update_priors(statistics, min_factor_variance)
        if rotate:
            self._rotate_factors(person_moments)
        if not has_new_persons:
            gain += self._update_link(statistics.rating_count)
        for prior, posterior in (*self.measures, self.item_factors):
            posterior.update_prior_mean(prior.coefficients)
        return float(gain / statistics.rating_count)

    def collect_element_posteriors(self) -> ElementPosteriors:
        """Return the posteriors of all facets other than person, as the kernels read them."""
        item_factors = self.item_factors.posterior
        measure = np.concatenate([posterior.mean[:, 0] for _, posterior in self.measures])
        variance = np.concatenate([posterior.variance[:, 0] for _, posterior in self.measures])
        variance[: self.ratings.item_count] += item_factors.variance @ self.person_mean_squares
        return ElementPosteriors(measure, variance * self.pooled, item_factors.mean, item_factors.variance)

    def collect_person_estimates(self) -> PersonEstimates:
        """Return the posteriors of all persons, gathered from the shards."""
        fields = self.person_shards.map_reduce(PersonShard.collect_estimates, self.ability_prior.coefficients)
        return PersonEstimates(**{name: np.asarray(values) for name, values in fields.items()})

    def compute_item_moments(self) -> np.ndarray:
        """Return the item factors' second moments [factor, factor], averaged over the ratings."""
        return np.divide(*self.item_factors.posterior.sum_second_moments(self.rating_counts[0]))

    def compute_link_basis(self) -> np.ndarray:
        """Return a square root [parameter, direction] of the link's conditional covariance at the last pass."""
        locations = LocationDistribution.from_totals(self._totals, len(self.ratings.store))
        return compute_link_basis(self.link_parameters, locations, self.ratings.normal_link)

    def _update_elements(self, sums: VariationalSums, trust_radius: float) -> float:
        """Take a diagonal Newton step for each element, and return the predicted gain in log density.

        An item's curvature uses the mean squares of all persons' factors. Those of its raters predict no better.
        """
        item_prior, item_factors = self.item_factors
        facets = zip(self.measures, self.ratings.element_slices, self._newton_solvers, strict=True)
        for facet_index, (population, elements, solver) in enumerate(facets):
            prior, measures = population
            score, information = np.hsplit(sums.elements[elements].astype(np.float32), 2)
            measures.variance[:] = 1 / (information + 1 / prior.variance)
            gradient = score + population.compute_prior_gradient()
            if facet_index > 0:
                measures.mean += solver.compute_step(gradient, measures.variance, np.ones(1, np.float32), trust_radius)
                continue

            factor_variance = self.free_mask / (information * self.person_mean_squares + 1 / item_prior.variance)
            step = solver.compute_step(
                gradient=np.hstack([gradient, sums.item_gradient + self.item_factors.compute_prior_gradient()]),
                inverse_hessian=np.hstack([measures.variance, factor_variance]),
                norm_weights=np.insert(self.person_mean_squares, 0, 1),
                trust_radius=trust_radius,
            )
            measures.mean += step[:, :1]
            item_factors.mean += step[:, 1:]
            item_factors.variance[:] = factor_variance * self.pooled
        return sum(solver.predicted_gain for solver in self._newton_solvers)

    def _update_priors(self, statistics: PassStatistics, min_factor_variance: float | None) -> None:
        min_measure_variance = self.rating_variance * _MIN_MEASURE_PRIOR_VARIANCE if self.pooled else None
        tasks: list[Callable[[], None]] = [partial(self._update_person_priors, statistics, min_measure_variance)]
        if self.pooled:
            min_variance = None if min_factor_variance is None else min_factor_variance * self.rating_variance
            tasks.append(partial(self.item_factors.update_prior, min_variance))
            tasks += [partial(population.update_prior, min_measure_variance) for population in self.measures]
        map_threads(call, tasks)

    def _update_person_priors(self, statistics: PassStatistics, min_ability_variance: float | None) -> None:
        """Update the persons' priors. Their factors' variance is fixed: only its product with the items' matters."""
        directions = [self.ability_prior.compute_direction(statistics.ability_statistics)]
        variances = [self.ability_prior.variance]
        if self.pooled:
            directions.append(self.person_factor_prior.compute_direction(statistics.factor_statistics))
            variances.append(self.person_factor_prior.variance)
        curvatures = self.person_shards.map_reduce(PersonShard.compute_directional_curvatures, directions, variances)
        self.ability_prior.update(statistics.ability_statistics, curvatures[0], min_ability_variance)
        if self.pooled:
            self.person_factor_prior.update(statistics.factor_statistics, curvatures[1], None)

    def _rotate_factors(self, person_moments: np.ndarray) -> None:
        """Whiten the person factors and decorrelate the item factors, in order of descending variance.

        The products are unchanged, and the diagonal approximations of the priors and Hessians become more accurate.
        """
        unpadded = np.s_[: self.rank, : self.rank]
        eigenvalues, eigenvectors = np.linalg.eigh(person_moments[unpadded])
        square_root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 1e-6 * eigenvalues[-1])) @ eigenvectors.T
        whitened_item_moments = square_root @ self.compute_item_moments()[unpadded] @ square_root
        rotation = np.linalg.eigh(whitened_item_moments).eigenvectors[:, ::-1]
        item_transform = np.eye(len(self.free_mask))
        item_transform[unpadded] = square_root @ rotation
        person_transform = np.linalg.inv(item_transform).T

        self.item_factors.transform_columns(item_transform)
        self.person_factor_prior.transform_columns(person_transform)
        self.person_shards.update(PersonShard.transform_factors, person_transform)
        self.person_mean_squares = np.diag(person_transform.T @ person_moments @ person_transform).astype(np.float32)
        last_item_step = self._newton_solvers[0].last_step
        last_item_step[:, 1:] = last_item_step[:, 1:] @ item_transform

    def _update_link(self, rating_count: int) -> float:
        """Update the link, shift and scale all locations with it, and return the predicted gain in log density."""
        step = compute_link_step(
            self.link_parameters, self._totals, rating_count, self.ratings.normal_link, self.pooled
        )
        self.link_parameters = step.parameters
        for population in (*self.measures, self.item_factors):
            population.rescale(step.scale)
        self.ability_prior.transform_columns(np.array([[step.scale]]))
        self.ability_prior.shift_mean(step.shift)
        self.person_shards.update(PersonShard.rescale_abilities, step.scale, step.shift)
        return step.predicted_gain


def _compute_person_gram(persons: PersonFeatures, sample_mask: np.ndarray) -> tuple[np.ndarray, int]:
    return compute_sample_gram(persons.features, sample_mask)


class StageSchedule(NamedTuple):
    """Nested random samples of persons, which depend only on the seed and the persons' rating counts.

    The early passes only need to find the item factors' directions, for which a sample suffices.
    """

    stage_count: int
    first_stage: np.ndarray  # [person]; `stage_count` for a person without ratings
    sample_mask: np.ndarray  # [person]: whether the priors are estimated from the person. Early stages have priority.

    @classmethod
    def from_ratings(cls, ratings: ChunkedRatings, allow_subsampling: bool, rng: np.random.Generator) -> StageSchedule:
        """Draw the samples. The last stage has every person with ratings."""
        counts = ratings.ratings_per_person
        shuffled_persons = rng.permutation(np.flatnonzero(counts))
        min_rating_count = max(_MIN_STAGE_RATINGS, _MIN_STAGE_RATINGS_PER_ITEM * ratings.item_count)
        stage_sizes = [len(shuffled_persons)]
        while allow_subsampling:
            size = stage_sizes[-1] // _STAGE_GROWTH_FACTOR
            if size < _MIN_STAGE_PERSONS or counts[shuffled_persons[:size]].sum() < min_rating_count:
                break
            stage_sizes.append(size)

        first_stage = np.full(ratings.person_count, len(stage_sizes), np.uint8)
        for size in stage_sizes:
            first_stage[shuffled_persons[:size]] -= 1
        return cls(len(stage_sizes), first_stage, make_sample_mask(shuffled_persons, ratings.person_count))


def run_variational_inference(
    ratings: ChunkedRatings,
    shards: Shards[ChunkedRatings],
    rank: int,
    pooled: bool,
    seed: int,
    result: EstimationResult,
) -> VariationalOptimizer:
    """Run variational inference, and return its final state.

    The timings, the number of passes, and the convergence flag and message are written to `result`.
    """
    rng = np.random.default_rng(seed)
    with result.time_stage("pattern"):
        schedule = StageSchedule.from_ratings(ratings, pooled, rng)
        optimizer = VariationalOptimizer(ratings, shards, rank, schedule, pooled, rng)
    with result.time_stage("search"):
        if pooled:
            gain = _fit_factors_jointly(optimizer, schedule.stage_count, rng, result)
        else:
            gain = _fit_factors_sequentially(optimizer, rng, result)
    result.convergence_message = f"{result.sweep_count} passes; the last gained {gain:.1g} nats per rating."
    if not result.converged:
        result.convergence_message += f" {ITERATION_LIMIT_MESSAGE}"
    return optimizer


def _fit_factors_jointly(
    optimizer: VariationalOptimizer, stage_count: int, rng: np.random.Generator, result: EstimationResult
) -> float:
    """Estimate all factors together on growing samples of persons, and return the last pass's gain."""
    final_tolerance = float(np.clip(len(optimizer.ratings.store) * 3e-11, *_TOLERANCES))
    optimizer.activate_factors(range(optimizer.rank), rng)
    # Estimating the factors' prior variances during burn-in would shrink to 0 those that explain nothing yet.
    is_burned_in = False
    with show_progress("Estimating", None) as report_progress:
        for stage in range(stage_count):
            is_last_stage = stage == stage_count - 1
            tolerance = final_tolerance if is_last_stage else _EARLY_STAGE_TOLERANCE
            min_factor_variance = _MIN_FACTOR_VARIANCE if is_last_stage else _MIN_EARLY_FACTOR_VARIANCE
            for iteration in range(_MAX_PASSES if is_last_stage else _MAX_EARLY_STAGE_PASSES):
                gain = optimizer.run_iteration(
                    stage,
                    has_new_persons=iteration == 0,
                    min_factor_variance=min_factor_variance if is_burned_in else None,
                    rotate=result.sweep_count < _MAX_BURN_IN_PASSES or iteration == 0,
                )
                result.sweep_count += 1
                report_progress(result.sweep_count)
                result.converged = is_burned_in and iteration > 0 and gain < tolerance
                if result.converged:
                    break
                if result.sweep_count >= (_MIN_BURN_IN_PASSES if gain < _BURN_IN_TOLERANCE else _MAX_BURN_IN_PASSES):
                    is_burned_in = True
    return gain


def _fit_factors_sequentially(
    optimizer: VariationalOptimizer, rng: np.random.Generator, result: EstimationResult
) -> float:
    """Estimate the measures, then add one factor at a time and fix it, as Linacre did. Return the last pass's gain."""
    result.converged = True
    with show_progress("Estimating", optimizer.rank) as report_progress:
        for factor_count in range(optimizer.rank + 1):
            optimizer.activate_factors(range(max(factor_count - 1, 0), factor_count), rng)
            for iteration in range(_MAX_PASSES):
                gain = optimizer.run_iteration(0, has_new_persons=False, min_factor_variance=None, rotate=False)
                result.sweep_count += 1
                if iteration >= _MIN_BURN_IN_PASSES and gain < max(_TOLERANCES):
                    break
            else:
                result.converged = False
            report_progress(factor_count)
    return gain
