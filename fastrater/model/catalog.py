"""The catalog of named models. docs/models.md gives each one's source equation."""

from fastrater.errors import check_choice
from fastrater.model.specification import Model

_MFRM_LOCATION = "person - item - rater"

_MODELS = [
    Model(name="rasch", categories=2, purpose="Dichotomous responses"),
    Model(name="andrich", purpose="One rating scale for all items"),
    Model(name="grouped", thresholds="group", purpose="One rating scale per group of items"),
    Model(name="pcm", thresholds="item", purpose="One rating scale per item"),
    Model(name="person-style", thresholds="person", purpose="Persons differ in response style"),
    Model(name="steps-success", thresholds="item", link="success", purpose="Sequential steps, from the lowest"),
    Model(name="steps-failure", thresholds="item", link="failure", purpose="Sequential steps, from the highest"),
    Model(name="gpcm", slope="item", thresholds="item", paper="uto", purpose="Items differ in discrimination"),
    Model(
        name="grm",
        location="person",
        slope="item",
        thresholds="item",
        link="cumulative",
        paper="uto",
        purpose="Items differ in discrimination, with graded responses",
    ),
    Model(name="mfrm", location=_MFRM_LOCATION, paper="uto", purpose="Raters differ in severity"),
    Model(
        name="patz1999",
        location="person - item:rater",
        slope="item",
        thresholds="item",
        paper="uto",
        purpose="Severity differs by item",
    ),
    Model(
        name="ueno2008",
        location="person - item",
        slope="item",
        thresholds="rater",
        link="cumulative",
        paper="uto",
        purpose="Raters restrict their range",
    ),
    Model(
        name="uto2016",
        location="person - rater",
        slope="item * rater",
        thresholds="item",
        link="cumulative",
        paper="uto",
        purpose="Raters differ in consistency",
    ),
    Model(
        name="hrm",
        location=_MFRM_LOCATION,
        thresholds="item",
        paper="uto",
        family="hierarchy",
        purpose="Raters observe an ideal rating with error",
    ),
    Model(
        name="gmfrm",
        location=_MFRM_LOCATION,
        slope="item * rater",
        thresholds="rater",
        paper="uto",
        purpose="Raters differ in consistency and range",
    ),
    Model(
        name="full",
        location=f"{_MFRM_LOCATION} - item:rater",
        slope="item * rater",
        thresholds="item + rater",
        purpose="All item and rater effects",
    ),
    Model(
        name="rasch-svd", location=_MFRM_LOCATION, family="lowrank", rank=32, purpose="Latent factors, for prediction"
    ),
    Model(name="svd", location=_MFRM_LOCATION, family="svd", rank=32, purpose="Latent factors of the raw scores"),
    Model(name="knn", location=_MFRM_LOCATION, family="neighbours", purpose="Nearest neighbours, by item"),
    Model(
        name="knn-person", location=_MFRM_LOCATION, family="person_neighbours", purpose="Nearest neighbours, by person"
    ),
    Model(name="boltzmann", location=_MFRM_LOCATION, family="boltzmann", purpose="A hidden unit, for prediction"),
]
CATALOG = {model.name: model for model in _MODELS}
MODEL_ALIASES = {"rsm": "andrich", "knn-item": "knn"}


def get_named_model(name: str) -> Model:
    """Return the model with this case-insensitive name or alias, or raise InputError."""
    canonical_name = MODEL_ALIASES.get(name.lower(), name.lower())
    check_choice("model", canonical_name, CATALOG)
    return CATALOG[canonical_name]
