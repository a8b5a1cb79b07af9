"""Text that the report's parts share: column descriptions and facet names."""

import re

from fastrater.inference.metadata import FitMetadata

# Shown under each table of the page, and as tooltips.
COLUMN_DESCRIPTIONS = {
    "n": "The number of ratings, or for a facet the number of elements.",
    "measure": "Higher means more able for a person, harder for an item, and more severe for a rater.",
    "se": "Standard error: the uncertainty of the estimate.",
    "lower": "The lower end of the measure's 95% interval.",
    "upper": "The upper end of the measure's 95% interval.",
    "slope": "An item's discrimination, or a rater's consistency. Higher is better.",
    "subset": "Only measures in the same subset can be compared.",
    "extreme": "All its ratings are at one end of the scale, so the measure is a convention.",
    "displacement": "How far the ratings would move an anchored measure.",
    "observed_average": "The raw average score.",
    "expected_average": "The average that the measures alone predict.",
    "fair_average": "The expected score with every other facet at its mean.",
    "fair_lower": "The lower end of the fair average's 95% interval.",
    "fair_upper": "The upper end of the fair average's 95% interval.",
    "severity_points": "How much lower than the average rater they score the average work.",
    "infit": "Noise, weighted toward well-targeted ratings: 1 as expected, 0.5 to 1.5 useful, above 2 harmful.",
    "outfit": "Noise, sensitive to outliers: 1 as expected, 0.5 to 1.5 useful, above 2 harmful.",
    "infit_z": "Infit as a z score. It grows with the number of ratings.",
    "outfit_z": "Outfit as a z score. It grows with the number of ratings.",
    "point_measure": "The correlation of the scores with their modelled locations.",
    "p_above_cut": "The probability that the fair average is above the cut score.",
    "rmse": "The root mean square of the standard errors.",
    "true_sd": "The standard deviation of the measures, corrected for measurement error.",
    "separation": "The true standard deviation, in units of the standard error.",
    "strata": "The number of levels that can be distinguished.",
    "reliability": "The proportion of variance that is not error. For raters, low is good.",
    "chi_square": "The test that all elements have the same measure.",
    "pairs": "Pairs of ratings of the same work by different raters.",
    "agreement": "The proportion of those pairs with the same score.",
    "average_measure": "The mean location, in logits, of the ratings with this score. It should rise.",
    "andrich": "Where this score becomes more probable than the one below.",
    "thurstone": "Where this score or a higher one has a probability of 50%.",
    "half_point": "Where the expected score is half a step below this one.",
    "modal_from": "Where this score starts to be the most probable. If both ends are blank, it never is.",
    "bias": "In logits. Positive means scored higher than expected.",
    "q": "The p-value, adjusted for the number of tests.",
    "z": "The residual in standard deviations.",
    "loading": "Items with opposite signs contrast with each other.",
    "eigenvalue": "The component's strength, in items.",
    "by_chance": "The first eigenvalue that noise alone would give.",
}
_IRREGULAR_PLURALS = {"criterion": "criteria", "criteria": "criteria", "class": "classes"}


def pluralize_facet(facet: str) -> str:
    """Return the English plural of a facet's name. A name that already ends in "s" is unchanged."""
    stem = re.sub(r"(?<=[^aeiou])y$", "ie", facet).removesuffix("s")
    return _IRREGULAR_PLURALS.get(facet.lower(), f"{stem}s")


def format_facet_counts(metadata: FitMetadata) -> list[str]:
    """Return a phrase for each facet, such as "1,200 persons" or "1 item"."""
    return [f"{len(ids):,} {facet if len(ids) == 1 else pluralize_facet(facet)}" for facet, ids in metadata.ids.items()]
