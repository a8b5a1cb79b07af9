"""The public classes expose what the reference documents, and the families declare what they support."""

import gc
import inspect
import pickle
import re
import weakref
from pathlib import Path

import numpy as np
import pytest

import fastrater as fr
from fastrater.families.registry import get_family
from fastrater.inference.settings import METHODS
from fastrater.model.catalog import CATALOG

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
REFERENCE = (DOCS_DIRECTORY / "reference.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def ratings():
    return fr.simulate(persons=30)


def get_public_names(instance):
    return {name for name in dir(instance) if not name.startswith("_")}


def assert_members_have_docstrings(public_class):
    for name in get_public_names(public_class):
        assert getattr(public_class, name).__doc__, name


def test_fit_exposes_exactly_the_documented_names(ratings):
    fit = fr.fit(ratings, method="em")
    rows = re.search(r"^\| `Fit` \|.*?\n\n", REFERENCE, re.M | re.S)[0].splitlines()[2:-1]
    documented_names = {name for row in rows for name in re.findall(r"`(\w+)[(`]", row.split("|")[1])}
    assert get_public_names(fit) == documented_names - {"print"}
    assert_members_have_docstrings(fr.Fit)


def test_statistics_exposes_only_documented_names(ratings):
    statistics = fr.fit(ratings, method="em").statistics
    page = (DOCS_DIRECTORY / "statistics.md").read_text(encoding="utf-8")
    assert get_public_names(statistics) <= set(re.findall(r"[.`](\w+)\(", page))
    assert_members_have_docstrings(type(statistics))


def test_comparison_exposes_exactly_the_documented_names(ratings):
    comparison = fr.compare(ratings, "mfrm", method="em")
    description = re.search(r"a `Comparison`, with (.*)", REFERENCE)[1]
    assert get_public_names(comparison) == set(re.findall(r"`(\w+)`", description))
    assert_members_have_docstrings(fr.Comparison)


@pytest.mark.parametrize("model", ["mfrm", "knn"])
def test_used_fit_pickles_and_has_no_reference_cycle(ratings, model):
    fit = fr.fit(ratings, model, method="em")
    expected = fit.predict(ratings)
    summary = str(fit)
    fit.statistics.facets()
    restored_fit = pickle.loads(pickle.dumps(fit))
    np.testing.assert_array_equal(restored_fit.predict(ratings), expected)
    assert str(restored_fit) == summary

    state_reference = weakref.ref(fit._state)
    gc.disable()
    try:
        del fit
        assert state_reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", CATALOG)
def test_family_declaration_is_consistent(name):
    family = get_family(CATALOG[name])
    assert family.estimators.keys() <= METHODS.keys()
    assert {family.choose_method(None, False, rating_count) for rating_count in (10, 10**9)} <= family.estimators.keys()
    assert (family.build_pointwise_likelihood is None) == (family.build_marginal_likelihood is None)


@pytest.mark.parametrize(("model", "method"), [("hrm", "jmle"), ("rasch-svd", "jmle"), ("knn", "mcmc")])
def test_unsupported_method_raises_input_error(ratings, model, method):
    with pytest.raises(fr.InputError, match=f'{model} cannot be fitted with method="{method}".* Use .*method="em"'):
        fr.fit(ratings, model, method=method)


@pytest.mark.parametrize("name", sorted(set(fr.__all__) - {"InputError"}))
def test_public_signature_resolves(name):
    """Annotations are evaluated on inspection, so one that names a type-checking-only import raises NameError."""
    assert inspect.signature(getattr(fr, name)).parameters
