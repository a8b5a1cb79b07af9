"""The prior of the unconstrained parameters: normal given each term's log SD, with a mean and a precision."""

from dataclasses import dataclass

import numpy as np

from fastrater.model.layout import Layout
from fastrater.model.terms import Term
from fastrater_kernels.prior import FIXED

type Selection = slice | np.ndarray  # of parameters: a slice, a mask or indices
_ALL_PARAMETERS = slice(None)


@dataclass(frozen=True, eq=False)
class PriorPrecision:
    """The prior's precision matrix at given log SDs, as a linear operator. Fixed parameters have zero rows."""

    diagonal: np.ndarray  # [..., parameter]

    def multiply(self, vector: np.ndarray) -> np.ndarray:
        """Return precision @ vector, along the last axis."""
        return self.diagonal * vector

    def compute_quadratic_form(self, vector: np.ndarray) -> np.ndarray:
        """Return vector @ precision @ vector, along the last axis."""
        return np.vecdot(self.diagonal, vector**2)

    def compute_log_determinant(self) -> np.ndarray:
        """Return the log determinant of the rows and columns of the free parameters."""
        return np.log(np.where(self.diagonal > 0, self.diagonal, 1)).sum(axis=-1)

    def append_diagonal(self, diagonal: np.ndarray) -> PriorPrecision:
        """Return the precision of a longer vector, with independent coordinates of these precisions appended."""
        return PriorPrecision(np.append(self.diagonal, diagonal))


class ParameterPrior:
    """Independent normal priors: each free parameter has a separate mean, and the SD of its term.

    The SDs may be estimated, so methods take `log_sd` [..., term]. A `selection` restricts a method to some of the
    parameters, such as `layout.structural_slice`; its array arguments and its result then hold only those.

    Attributes:
        mean: [parameter]. A fixed parameter is held at its mean.
        log_sd: [term], as declared. For a term whose SD is estimated, it is the mean of the log SD's normal prior.
        term_indices: [parameter], into `layout.terms`, or FIXED. Only the kernels need it.
    """

    def __init__(self, layout: Layout) -> None:
        """Start with every parameter fixed at 0."""
        self._layout = layout
        self.mean = np.zeros(len(layout))
        self.log_sd = np.log([term.sd for term in layout.terms])
        self.term_indices = np.full(len(layout), FIXED, np.int8)

    @property
    def free_mask(self) -> np.ndarray:
        """Whether each parameter is estimated."""
        return self.term_indices != FIXED

    def set_parameters(
        self,
        term: Term,
        selection: Selection | tuple[Selection, slice],
        mean: np.ndarray | float,
        *,
        free: np.ndarray | bool,
    ) -> None:
        """Set the mean of a term's parameters, and whether they are free. `selection` indexes [element, slot]."""
        layout = self._layout
        layout.get_term_view(term, self.mean)[selection] = mean
        layout.get_term_view(term, self.term_indices)[selection] = np.where(free, layout.terms.index(term), FIXED)

    def find_free_parameters(self, term: Term) -> np.ndarray:
        """Return the indices of a term's free parameters."""
        return np.flatnonzero(self.term_indices == self._layout.terms.index(term))

    def count_free_parameters(self) -> np.ndarray:
        """Return the number of free parameters of each term."""
        return np.bincount(self.term_indices[self.free_mask], minlength=len(self._layout.terms))

    def expand_term_values(
        self, term_values: np.ndarray, selection: Selection = _ALL_PARAMETERS, *, fixed_value: float = 0
    ) -> np.ndarray:
        """Return [..., parameter] with each term's value from [..., term], and `fixed_value` for fixed parameters."""
        padding = np.full((*term_values.shape[:-1], 1), fixed_value, term_values.dtype)
        return np.concatenate([term_values, padding], axis=-1)[..., self.term_indices[selection]]  # FIXED is -1

    def compute_precision(self, log_sd: np.ndarray, selection: Selection = _ALL_PARAMETERS) -> PriorPrecision:
        """Return the precision matrix. An infinite log SD makes a term's prior flat."""
        return PriorPrecision(self.expand_term_values(np.exp(-2 * log_sd), selection))

    def compute_log_density(
        self, parameters: np.ndarray, log_sd: np.ndarray, selection: Selection = _ALL_PARAMETERS
    ) -> np.ndarray:
        """Return (log det P - (x - mean)' P (x - mean)) / 2 for x [..., parameter], omitting the powers of 2 pi."""
        precision = self.compute_precision(log_sd, selection)
        quadratic_form = precision.compute_quadratic_form(parameters - self.mean[selection])
        return (precision.compute_log_determinant() - quadratic_form) / 2

    def compute_gradient(
        self, parameters: np.ndarray, log_sd: np.ndarray, selection: Selection = _ALL_PARAMETERS
    ) -> np.ndarray:
        """Return P (mean - x), the gradient of the log density with respect to x [..., parameter]."""
        return self.compute_precision(log_sd, selection).multiply(self.mean[selection] - parameters)

    def sample_parameters(self, log_sd: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw [..., parameter]: one vector for each set of log SDs."""
        sd = self.expand_term_values(np.exp(log_sd))
        return self.mean + sd * rng.standard_normal(sd.shape)
