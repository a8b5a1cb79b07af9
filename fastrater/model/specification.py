"""The specification of a model: a link, and formulas of the facets that its location, slope and thresholds vary by."""

import re
from dataclasses import dataclass

from fastrater.errors import InputError, check_choice, check_count

type FacetTuple = tuple[str, ...]  # the facets of one term; several make an interaction

LINKS = ("adjacent", "cumulative", "success", "failure")  # in the kernels' order
MAX_RANK = 512

# The template of `str(model)` for each family name that fit.h5 stores. {formula} describes the general form.
_FAMILY_DESCRIPTIONS = {
    "": "{formula}",
    "hierarchy": "a partial credit model gives each performance an ideal rating; raters have a shift and a spread",
    "lowrank": "{model.location} + up to {model.rank} factors; shared thresholds; adjacent link",
    "svd": "{model.location} + up to {model.rank} factors; normal link on the scores",
    "neighbours": "{formula}; plus the person's residuals on the most similar items",
    "person_neighbours": "{formula}; plus the item's residuals from the most similar persons",
    "boltzmann": "{formula}; plus two weights, gated by a hidden unit on the other residuals",
}


@dataclass(frozen=True)
class Model:
    """An item response model, to pass to `fit`, `compare`, `evaluate` or `simulate` in place of a model's name.

    A rating in one of K categories has the linear predictors

        z_k = slope * (location - threshold_k)        k = 1 .. K-1

    which the link maps to category probabilities. A custom model needs only the first four arguments:

        Model(location="person - item - rater - rater:day", slope="rater", thresholds="item", link="cumulative")

    Args:
        location: facets separated by " + " or " - ", with the spaces, such as "person - item - rater - item:rater".
            It must add person. A colon makes an interaction, which implies the main effects of its facets.
        slope: the facets whose slopes multiply, such as "item * rater"; "1" for one common slope; or "" to fix the
            slope at 1.
        thresholds: the facets that the thresholds vary by, such as "item + rater"; or "" for one shared set.
        link: "adjacent" (adjacent-category logit), "cumulative" (cumulative logit), "success" (continuation ratio)
            or "failure" (reverse continuation ratio).
        name: the label in summaries and tables. Models that are compared need distinct names.
        purpose: the one-line description that `fastrater models` prints.
        paper: the source of the priors and constraints under convention="paper": "linacre" or "uto".
        categories: the required number of categories, or None to accept any.
        family: "" for the general form above. The named models that extend it have "hierarchy", "lowrank", "svd",
            "neighbours", "person_neighbours" or "boltzmann".
        rank: the maximum number of latent factors, from 1 to 512, for the families "lowrank" and "svd".

    Raises:
        InputError: if a formula is malformed or repeats a term, or if `link`, `family` or `rank` is invalid.
    """

    location: str = "person - item"
    slope: str = ""
    thresholds: str = ""
    link: str = "adjacent"
    name: str = "custom"
    purpose: str = ""
    paper: str = "linacre"
    categories: int | None = None
    family: str = ""
    rank: int | None = None

    def __post_init__(self) -> None:
        check_choice("link", self.link, LINKS)
        check_choice("The family", self.family, _FAMILY_DESCRIPTIONS)
        if self.rank is not None:
            check_count("rank", self.rank, 1, MAX_RANK)
            object.__setattr__(self, "rank", int(self.rank))  # NumPy integers are not JSON serializable
        if self.location_signs.get(("person",)) != 1:
            raise InputError(
                f"The location '{self.location}' must add person, in lower case and with spaces around the signs, "
                "as in 'person - item - rater'."
            )
        if ("person",) in self.slope_terms and len(self.location_signs) == 1:
            raise InputError(
                f"The slope '{self.slope}' is not identified with the location '{self.location}': a person's slope is "
                "confounded with their ability. Add another facet to the location."
            )
        _ = self.threshold_terms  # parsing validates the formula

    @property
    def location_signs(self) -> dict[FacetTuple, int]:
        """The sign, 1 or -1, of each term of `location`. A term is a tuple of facet names."""
        tokens = re.split(r"\s([-+])\s", f" + {self.location}")[1:]  # signs and terms alternate
        terms = _parse_terms(tokens[1::2], self.location)
        return {facets: 1 if sign == "+" else -1 for facets, sign in zip(terms, tokens[::2], strict=True)}

    @property
    def slope_terms(self) -> list[FacetTuple]:
        """The terms of `slope`, each a tuple of facet names. A common slope has none."""
        if self.slope.strip() in ("", "1"):
            return []
        return _parse_terms(self.slope.split("*"), self.slope)

    @property
    def threshold_terms(self) -> list[FacetTuple]:
        """The terms of `thresholds`, each a tuple of facet names. Shared thresholds have none."""
        if not self.thresholds.strip():
            return []
        return _parse_terms(re.split(r"\s\+\s", self.thresholds), self.thresholds)

    @property
    def facets(self) -> list[str]:
        """The distinct facet names in the three formulas."""
        terms = [*self.location_signs, *self.slope_terms, *self.threshold_terms]
        return list(dict.fromkeys(name for facets in terms for name in facets))

    def __str__(self) -> str:
        """Return the one-line description that summaries print."""
        clauses = [self.location]
        if self.slope:
            clauses.append(f"slope by {self.slope}" if self.slope_terms else "one common slope")
        clauses.append(f"thresholds by {self.thresholds}" if self.thresholds else "shared thresholds")
        clauses.append(f"{self.link} link")
        return _FAMILY_DESCRIPTIONS[self.family].format(formula="; ".join(clauses), model=self)


def _parse_terms(term_texts: list[str], formula: str) -> list[FacetTuple]:
    """Parse terms such as "item:rater". `formula` is their source, for error messages."""
    # Person sorts first so that a person's cells are contiguous. The other names are sorted so that a:b equals b:a.
    terms = [
        tuple(sorted((name.strip() for name in text.split(":")), key=lambda name: (name != "person", name)))
        for text in term_texts
    ]
    for facets in terms:
        if not all(facets):
            raise InputError(f"A facet's name is missing in '{formula}'.")
        if terms.count(facets) > 1 or len(set(facets)) < len(facets):
            raise InputError(f"'{formula}' has {':'.join(facets)} twice, so the model is not identified.")
    return terms
