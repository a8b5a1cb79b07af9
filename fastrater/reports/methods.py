"""Write a paragraph for a paper's methods section: the model, its constraints and signs, and the estimator."""

from importlib.metadata import PackageNotFoundError, version

from fastrater.inference.metadata import FitMetadata
from fastrater.inference.optimize import EXTREME_SCORE_ADJUSTMENT
from fastrater.model.specification import Model
from fastrater.model.terms import Term
from fastrater.reports.tables import ReportTables
from fastrater.reports.text import format_facet_counts
from fastrater.statistics.columns import ReportingUnits
from fastrater.statistics.rater_flags import FALSE_DISCOVERY_RATE

_LINK_DESCRIPTIONS = {
    "adjacent": "the log odds of each category against the one below",
    "cumulative": "the log odds of reaching each category or a higher one",
    "success": "the log odds of passing each step, given that it was reached,",
    "failure": "the log odds of each category against all lower ones",
}


def format_methods_paragraph(tables: ReportTables) -> str:
    """Return the paragraph, as plain text."""
    metadata = tables.metadata
    model = metadata.model
    facet_counts = _join_with_and(format_facet_counts(metadata))
    model_name = "a custom model" if model.name == "custom" else f"the {model.name} model"
    sentences = [
        f"We analysed {metadata.input_summary.used:,} ratings on a {len(metadata.scale)}-category scale "
        f"({facet_counts}) with {model_name} in {_get_program_name()}.",
        f"The model was {model}." if model.family else _describe_model_equation(model),
        *_describe_constraints(metadata),
        *_describe_estimation(tables),
        "Fit statistics were computed at the point estimates.",
    ]
    if tables.biases:
        sentences.append(
            "Tests of bias were adjusted by the Benjamini-Hochberg procedure, "
            f"at a {FALSE_DISCOVERY_RATE:.0%} false discovery rate."
        )
    return " ".join(sentences)


def _describe_model_equation(model: Model) -> str:
    predictor = f"({model.location} - threshold)"
    if model.slope:
        slope = f"a slope for each {model.slope}" if model.slope_terms else "a slope"
        predictor = f"{slope} times {predictor}"
    thresholds = f"varied by {model.thresholds}" if model.thresholds else "were shared by all ratings"
    return f"In it, {_LINK_DESCRIPTIONS[model.link]} were {predictor}, and the thresholds {thresholds}."


def _describe_constraints(metadata: FitMetadata) -> list[str]:
    """Return sentences on the signs, the identification constraints, the anchors and the reporting units."""
    settings = metadata.settings
    terms = metadata.layout.terms
    location_terms = [term for term in terms if term.role == "location" and term.facets]
    negative_terms = [term for term in location_terms if term.sign < 0]
    negative_clause = f", and a higher {_format_terms(negative_terms)} measure lower ratings" if negative_terms else ""
    sentences = [f"A higher person measure means higher ratings{negative_clause}."]

    noncentered_facet = settings.noncenter or "person"
    if settings.traits.has_priors:
        centered_terms = [term for term in location_terms if term.is_centered]
    else:
        centered_terms = [
            term for term in location_terms if term.facets != (noncentered_facet,) and term.name not in settings.anchors
        ]
    if centered_terms:
        sentences.append(
            f"The {_format_terms(centered_terms)} measures were centred on zero, "
            f"and the {noncentered_facet} measures were unconstrained."
        )
    if settings.anchors:
        sentences.append(f"Anchor values fixed some or all of these: {_join_with_and(list(settings.anchors))}.")
    if ReportingUnits.from_settings(settings) != ReportingUnits():
        sentences.append(f"Measures are reported as {settings.umean:g} + {settings.uscale:g} x logits.")
    if any(term.is_first_rater_fixed for term in terms):
        sentences.append("The first rater's parameters were fixed, as in Uto and Ueno (2018).")
    slope_terms = [term for term in terms if term.role == "slope" and term.is_centered and not term.includes_intercept]
    if slope_terms:
        sentences.append(f"The {_format_terms(slope_terms)} slopes had a geometric mean of 1.")
    if metadata.model.slope and not any(term.is_ability and term.is_sd_estimated for term in terms):
        sentences.append("The persons' prior standard deviation was fixed at 1.")
    return sentences


def _describe_estimation(tables: ReportTables) -> list[str]:
    """Return sentences on the priors, the estimator and convergence."""
    settings = tables.metadata.settings
    result = tables.state.result
    status = "Convergence" if result.converged else "The fit did not converge"
    convergence = f"{status}: {result.convergence_message}"
    if not settings.traits.has_priors:
        return [
            "Estimates were by joint maximum likelihood, without bias correction.",
            "Elements with extreme scores were excluded, "
            f"and then measured at {EXTREME_SCORE_ADJUSTMENT} score points from the extreme.",
            convergence,
        ]
    if settings.flat_priors:
        priors = "Person measures were assumed to be normally distributed, and the other parameters had flat priors."
    elif settings.convention == "paper":
        priors = "Priors were normal and fixed, following the model's source."
    else:
        priors = "Priors were normal, with standard deviations estimated from the data."
    if settings.traits.has_draws:
        estimator = (
            f"Estimates are posterior means with 95% intervals, from {settings.chain_count} Markov chains with "
            f"{settings.warmup_sweep_count:,} warm-up iterations per chain (seed {settings.seed})."
        )
    else:
        estimator = (
            "Estimates maximise the marginal posterior; person measures are posterior means, with 95% intervals."
        )
    return [priors, estimator, convergence]


def _format_terms(terms: list[Term]) -> str:
    """Return a phrase such as "item, rater and person by item"."""
    return _join_with_and([" by ".join(term.facets) for term in terms])


def _join_with_and(phrases: list[str]) -> str:
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}" if len(phrases) > 1 else "".join(phrases)


def _get_program_name() -> str:
    """Return "fastrater", with its version if the package is installed."""
    try:
        return f"fastrater {version('fastrater')}"
    except PackageNotFoundError:  # run from a checkout
        return "fastrater"
