"""The estimation methods, and the validated options that are stored with a fit."""

from dataclasses import dataclass, field
from typing import Any

from fastrater.errors import InputError, check_choice, check_count, format_option
from fastrater.model.terms import CONVENTIONS

UNUSED_SCORE_POLICIES = ("close", "keep")
MAX_RATINGS_FOR_DEFAULT_MCMC = 200_000  # above it, the default method is "em"
MAX_SEED = 2**63 - 1
DEFAULT_CHAIN_COUNT = 4
DEFAULT_WARMUP_SWEEP_COUNT = 200

Anchors = dict[str, dict[str, Any]]  # logits, by quantity and id; a set of thresholds is keyed by each upper score


@dataclass(frozen=True, kw_only=True)
class MethodTraits:
    """What a method's estimates mean, in every family. Test these traits instead of comparing method names."""

    has_priors: bool = True  # otherwise measures are unshrunk maximum likelihood estimates, identified by centering
    has_draws: bool = False  # the fit stores posterior draws, reports R-hat and ESS, and can be resumed
    can_anchor_persons: bool = False
    can_shard: bool = False  # the ratings may be distributed over a cluster's workers
    exclusive_options: tuple[str, ...] = ()  # the keywords of `fit` that only this method accepts


METHODS = {
    "mcmc": MethodTraits(has_draws=True),
    "em": MethodTraits(can_shard=True, exclusive_options=("flat_priors",)),
    "jmle": MethodTraits(has_priors=False, can_anchor_persons=True, exclusive_options=("noncenter", "unused")),
}


@dataclass(frozen=True)
class Settings:
    """The options of one fit, after the defaults have been applied."""

    method: str
    convention: str = "default"
    seed: int = 0
    chain_count: int = DEFAULT_CHAIN_COUNT
    warmup_sweep_count: int = DEFAULT_WARMUP_SWEEP_COUNT
    draw_count: int | None = None  # per chain; None runs until convergence
    flat_priors: bool = False
    item_top: dict[str, str] | None = None  # the highest score of each item with a shorter scale; None infers them
    cut: float | None = None  # the cut score: the minimum average score for a pass
    anchors: Anchors = field(default_factory=dict)
    reference_measures: dict[str, float] = field(default_factory=dict)  # by facet, for fair averages
    umean: float = 0.0  # the tables report umean + uscale * logits
    uscale: float = 1.0
    noncenter: str | None = None  # the facet that jmle does not center; None is the persons
    unused: str | None = None  # how jmle treats a score that never occurs; None is "close"

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        check_choice("convention", self.convention, CONVENTIONS)
        check_count("seed", self.seed, 0, MAX_SEED)
        check_count("chains", self.chain_count, 1, 64)
        check_count("warmup", self.warmup_sweep_count, 1, 10**7)
        if self.draw_count is not None:
            check_count("draws", self.draw_count, 8, 10**6)
        if self.unused is not None:
            check_choice("unused", self.unused, UNUSED_SCORE_POLICIES)
        if self.flat_priors:
            self._check_option_is_accepted("flat_priors", ": without priors, chains have no stationary distribution")
        if self.noncenter is not None:
            self._check_option_is_accepted("noncenter")
        if self.unused is not None:
            self._check_option_is_accepted("unused")
        if self.convention != "default" and (self.anchors or not self.traits.has_priors):
            conflict = format_option("anchors") if self.anchors else format_option("method", self.method)
            raise InputError(
                f"{format_option('convention', self.convention)} sets the priors and constraints, "
                f"so it cannot be combined with {conflict}."
            )

    @property
    def traits(self) -> MethodTraits:
        """The traits of `method`."""
        return METHODS[self.method]

    def _check_option_is_accepted(self, option: str, explanation: str = "") -> None:
        if option not in self.traits.exclusive_options:
            method = next(name for name, traits in METHODS.items() if option in traits.exclusive_options)
            raise InputError(f"{format_option(option)} needs {format_option('method', method)}{explanation}.")
