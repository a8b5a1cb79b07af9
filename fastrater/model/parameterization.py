"""The linear transform from unconstrained parameters to the constrained values that the likelihood reads."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from fastrater.model.layout import Block, Layout
from fastrater.model.prior import ParameterPrior
from fastrater.model.terms import Term
from fastrater_kernels.prior import TERM_DTYPE, KernelPrior

# The prior of ordered thresholds in Uto and Ueno (2018), equation 17, which is stated for five categories.
_UTO_MEANS = (-1.5, -0.75, 0.75, 1.5)
_UTO_COVARIANCE = 0.16  # between any two thresholds of a set
_UTO_FIRST_THRESHOLD = -1.0  # the first rater's, which is fixed for identification


class Parameterization:
    """The unconstrained parameters of a layout, and the transform values = basis @ parameters of each element.

    The bases impose every constraint: a set of n thresholds has n - 1 free parameters, and a basis that makes it sum
    to 0. Anchored parameters are fixed.

    Attributes:
        prior: the distribution of the unconstrained parameters.
    """

    def __init__(self, layout: Layout, anchors: Mapping[Term, np.ndarray] | None = None) -> None:
        """Build the bases and the prior. `anchors` holds values [element, slot], with NaN for free elements."""
        self.layout = layout
        self.prior = ParameterPrior(layout)
        self._bases: list[np.ndarray] = []  # each [slot, slot]
        self._basis_indices = {block: self._initialize_block(block) for block in layout.blocks}  # each [element]
        for term, values in (anchors or {}).items():
            self._apply_anchors(term, values)

    @property
    def free_mask(self) -> np.ndarray:
        """Whether each parameter is estimated."""
        return self.prior.free_mask

    def build_kernel_prior(self) -> KernelPrior:
        """Return the prior and the bases in the kernels' types, with all bases zero-padded to one size."""
        layout = self.layout
        term_records = np.zeros(len(layout.terms), TERM_DTYPE)
        for index, term in enumerate(layout.terms):
            block_index = layout.blocks.index(layout.block_by_term[term])
            slots = layout.get_term_slots(term)
            slot_count = slots.stop - slots.start
            term_records[index] = (block_index, slots.start, slot_count, self.prior.log_sd[index], term.is_sd_estimated)

        max_width = max(len(basis) for basis in self._bases)
        padded_bases = np.zeros((len(self._bases), max_width, max_width))
        for padded_basis, basis in zip(padded_bases, self._bases, strict=True):
            padded_basis[: len(basis), : len(basis)] = basis
        basis_indices = np.concatenate(list(self._basis_indices.values()))
        return KernelPrior(term_records, self.prior.term_indices, self.prior.mean, basis_indices, padded_bases)

    def iterate_bases(self, block: Block) -> Iterator[tuple[np.ndarray | slice, np.ndarray]]:
        """Yield (elements, basis) for each distinct basis [slot, slot] of the block. `elements` is a mask or slice."""
        basis_indices = self._basis_indices[block]
        if basis_indices.min() == basis_indices.max():
            yield slice(None), self._bases[basis_indices[0]]
            return
        for basis_index in np.unique(basis_indices):
            yield basis_indices == basis_index, self._bases[basis_index]

    def set_threshold_basis(
        self, term: Term, elements: np.ndarray, basis: np.ndarray, fixed_values: np.ndarray
    ) -> None:
        """Replace the basis of some elements' thresholds.

        Args:
            basis: [threshold, parameter], square.
            fixed_values: the values at which the new parameters are fixed, with NaN for the free ones.
        """
        block = self.layout.block_by_term[term]
        slots = self.layout.get_term_slots(term)
        element_basis = np.eye(block.width)
        element_basis[slots, slots] = basis
        self._basis_indices[block][elements] = len(self._bases)
        self._bases.append(element_basis)
        self.prior.set_parameters(term, elements, np.nan_to_num(fixed_values), free=np.isnan(fixed_values))

    def constrain(self, parameters: np.ndarray) -> np.ndarray:
        """Return the values basis @ parameters, along the last axis, which may end after any block."""
        return self._multiply_by_bases(parameters, transpose=True)

    def unconstrain_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return basis' @ gradient: the gradient with respect to the parameters, from that for the values."""
        return self._multiply_by_bases(gradient, transpose=False)

    def unconstrain(self, values: np.ndarray) -> np.ndarray:
        """Return the parameters pinv(basis) @ values, with the fixed ones at their prior mean."""
        parameters = values.astype(np.float64)
        for block in self.layout.blocks:
            if block.width > 1:
                for elements, basis in self.iterate_bases(block):
                    block.get_view(parameters)[elements] = block.get_view(values)[elements] @ np.linalg.pinv(basis).T
        return np.where(self.free_mask, parameters, self.prior.mean)

    def _multiply_by_bases(self, flat: np.ndarray, transpose: bool) -> np.ndarray:
        """Right-multiply each element's row by its basis or its transpose. Without thresholds, that is the identity."""
        result = flat.copy()
        for block in self.layout.blocks:
            if block.terms[-1].role == "thresholds" and block.stop <= flat.shape[-1]:
                for elements, basis in self.iterate_bases(block):
                    matrix = basis.T if transpose else basis
                    block.get_view(result)[..., elements, :] = block.get_view(flat)[..., elements, :] @ matrix
        return result

    def _apply_anchors(self, term: Term, values: np.ndarray) -> None:
        """Fix the elements whose `values` are not NaN. In an unpooled term, their mean is the others' prior mean."""
        if term.role == "thresholds":
            anchored_elements = np.flatnonzero(~np.isnan(values[:, 0]))
            identity = np.eye(self.layout.threshold_count)
            self.set_threshold_basis(term, anchored_elements, identity, values[anchored_elements])
            return
        mean = np.nan_to_num(values, nan=0 if term.is_sd_estimated else np.nanmean(values))
        free_mask = self.layout.get_term_view(term, self.free_mask) & np.isnan(values)
        self.prior.set_parameters(term, slice(None), mean, free=free_mask)

    def _initialize_block(self, block: Block) -> np.ndarray:
        """Set the block's prior means and free parameters, append its bases, and return their indices [element]."""
        layout = self.layout
        for term in block.terms:
            if term.role != "thresholds":
                self.prior.set_parameters(term, slice(None), term.mean, free=True)
                if term.is_first_rater_fixed:
                    is_first_rater = layout.compute_facet_codes(block)["rater"] == 0
                    self.prior.set_parameters(term, is_first_rater, term.mean, free=False)

        basis_indices = np.full(block.element_count, len(self._bases), np.int32)
        last_term = block.terms[-1]
        if last_term.role != "thresholds":
            self._bases.append(np.eye(block.width))
            return basis_indices

        first_slot = block.term_slots[-1].start
        threshold_counts = layout.compute_max_categories(block)
        for threshold_count in np.unique(threshold_counts):
            elements = threshold_counts == threshold_count
            threshold_basis = build_sum_to_zero_basis(threshold_count, last_term.linear_trend_sd)
            stop_slot = first_slot + threshold_count
            basis = np.diag((np.arange(block.width) < first_slot).astype(float))
            basis[first_slot:stop_slot, first_slot : stop_slot - 1] = threshold_basis
            basis_indices[elements] = len(self._bases)
            self._bases.append(basis)
            mean = np.linalg.pinv(threshold_basis) @ _compute_threshold_prior_mean(last_term, threshold_count)
            self.prior.set_parameters(last_term, (elements, slice(threshold_count - 1)), mean, free=True)

        if last_term.is_first_rater_fixed and block.facets == ("rater",):
            basis, mean = _condition_on_first_threshold(last_term, layout.threshold_count)
            block.get_view(self.prior.mean)[0, : layout.threshold_count] = mean
            basis_indices[0] = len(self._bases)
            self._bases.append(basis)
        return basis_indices


def build_sum_to_zero_basis(threshold_count: int, linear_trend_sd: float) -> np.ndarray:
    """Return B [n, n - 1] with B B' = I - 1/n + linear_trend_sd^2 x x', for n thresholds and x = linspace(-1, 1, n).

    B is the orthonormal DCT-II basis without its constant column, times a Cholesky factor that adds the trend.
    """
    angles = np.outer(np.arange(threshold_count) + 0.5, np.arange(1, threshold_count)) * np.pi / threshold_count
    cosine_basis = np.cos(angles) * math.sqrt(2 / threshold_count)
    trend = cosine_basis.T @ np.linspace(-linear_trend_sd, linear_trend_sd, threshold_count)
    return cosine_basis @ np.linalg.cholesky(np.eye(threshold_count - 1) + np.outer(trend, trend))


def _compute_threshold_prior_mean(term: Term, threshold_count: int) -> np.ndarray:
    """Return the prior mean [threshold] that `term.prior_mean_kind` names."""
    if term.prior_mean_kind == "uto":
        return np.interp(np.linspace(0, 3, threshold_count), range(4), _UTO_MEANS)
    half_range = min((threshold_count - 1) / 2, 4) if term.prior_mean_kind == "even" else 0
    return np.linspace(-1, 1, threshold_count) * half_range


def _condition_on_first_threshold(term: Term, threshold_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Condition the prior of equation 17 on the first threshold, which the element's fixed first parameter holds.

    Returns:
        The element's basis [slot, slot], and the prior mean of its first `threshold_count` parameters.
    """
    covariance = _UTO_COVARIANCE + term.sd**2 * np.eye(threshold_count)
    mean = _compute_threshold_prior_mean(term, threshold_count)
    regression = covariance[1:, 0] / covariance[0, 0]
    factor = np.eye(threshold_count)
    factor[1:, 1:] = np.linalg.cholesky(covariance[1:, 1:] - np.outer(regression, covariance[0, 1:])) / term.sd
    conditional_mean = mean[1:] + regression * (_UTO_FIRST_THRESHOLD - mean[0])
    parameter_mean = np.linalg.solve(factor, np.r_[_UTO_FIRST_THRESHOLD, conditional_mean])

    # This maps the thresholds to their mean, which is the location, and their deviations from it.
    decomposition = np.vstack(
        [np.full(threshold_count, 1 / threshold_count), np.eye(threshold_count) - 1 / threshold_count]
    )
    return np.pad(decomposition @ factor, [(0, 0), (0, 1)]), parameter_mean
