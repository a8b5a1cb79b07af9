"""The residuals of a fit at its point estimates: the shared input of every table and statistic."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastrater.errors import InputError
from fastrater.inference.metadata import FitMetadata, TrainingData
from fastrater.inference.result import EstimationResult
from fastrater.model.data import ModelData
from fastrater.model.terms import Term
from fastrater.model.transforms import reconstruct_values
from fastrater.ratings import Store
from fastrater.ratings.text import sanitize_name
from fastrater.statistics.curves import Adjustment, ReferenceConditions
from fastrater.statistics.element_fit import (
    ResidualSums,
    compute_residual_sums,
    get_sums_array_name,
    unpack_residual_sums,
)
from fastrater.statistics.residuals import Residuals


@dataclass(frozen=True, eq=False, repr=False)
class ResidualAnalysis:
    """A fit's residuals, their sums by element, and its reference conditions, each computed on first access."""

    metadata: FitMetadata
    result: EstimationResult
    training_data: TrainingData | None  # None for a sharded fit
    build_adjustment: Callable[[EstimationResult], Adjustment]

    @property
    def measure_terms(self) -> list[Term]:
        """The terms that hold the measures of a single facet, in the order of the facets."""
        terms = {term.facets: term for term in self.metadata.layout.terms if term.role_properties.is_measure}
        return [terms[facet,] for facet in self.metadata.ids if (facet,) in terms]

    @property
    def non_person_facets(self) -> list[str]:
        """The names of all facets except "person"."""
        return [facet for facet in self.metadata.ids if facet != "person"]

    @property
    def scores(self) -> np.ndarray:
        """The score of each category."""
        return np.array(self.metadata.scale.scores)

    @property
    def store(self) -> Store:
        """The training data's ratings. Raises InputError for a sharded fit."""
        if self.training_data is None:
            raise InputError(
                "This fit did not store its training data, which these statistics need. Fit it on one machine."
            )
        return self.training_data.store

    @cached_property
    def extreme_masks(self) -> dict[str, np.ndarray]:
        """For each facet that has extreme elements, their mask [element]."""
        annotations = self.result.element_annotations
        masks = {facet: annotations.get(f"{sanitize_name(facet)}.extreme") for facet in self.metadata.ids}
        return {facet: mask for facet, mask in masks.items() if mask is not None and mask.any()}

    @cached_property
    def reference_conditions(self) -> ReferenceConditions:
        """The conditions under which fair averages and category curves are evaluated."""
        return ReferenceConditions(
            layout=self.metadata.layout,
            point_estimates={name: estimate[..., 0] for name, estimate in self.result.estimates.items()},
            extreme_masks=self.extreme_masks,
            adjustment=self.build_adjustment(self.result),
            reference_measures=self.metadata.settings.reference_measures,
        )

    @cached_property
    def residuals(self) -> Residuals:
        """The batched view of the training data at the point estimates."""
        model_data = ModelData(self.metadata.layout, self.store)
        values = reconstruct_values(model_data.layout, self.reference_conditions.point_estimates)
        return Residuals(model_data, values, self.extreme_masks, self.reference_conditions.adjustment)

    @cached_property
    def residual_sums(self) -> dict[str, ResidualSums]:
        """The residual sums by element, for each facet in the model."""
        facets = [facet for facet in self.metadata.ids if facet in self.metadata.model.facets]
        if self.training_data is None:  # a sharded fit stores the sums instead of its ratings
            arrays = self.result.family_arrays
            return {facet: unpack_residual_sums(arrays[get_sums_array_name(facet)]) for facet in facets}
        return compute_residual_sums(self.residuals, facets)

    def find_non_extreme_elements(self, term: Term) -> np.ndarray:
        """Return the mask of the term's elements that have ratings and are not extreme."""
        is_extreme = self.extreme_masks.get(term.facets[0], np.False_)
        return self.metadata.layout.block_by_term[term].rated_mask & ~is_extreme

    def get_category_counts(self, facet: str) -> np.ndarray:
        """Return the facet's numbers of ratings, as [element, category]."""
        elements = self.metadata.layout.elements
        return elements[facet,].category_counts if (facet,) in elements else self.store.count_by_category(facet)
