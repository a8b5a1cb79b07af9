"""Subsets and linking ratings agree with the design matrix's null space, and fits report disconnected designs."""

import numpy as np
import polars as pl
import pytest
import scipy.linalg
import scipy.sparse.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastrater as fr
from fastrater.model.identifiability import DesignNullSpace, find_subsets


def build_ratings(rows):
    """Return ratings with arbitrary scores, from ids [rating, facet]."""
    facets = dict(zip(["person", "item", "rater", "day"], np.array(rows).T, strict=False))
    return fr.Ratings.from_arrays(**facets, score=np.arange(len(rows)) % 2)


def find_rating_subsets(ratings):
    return find_subsets(DesignNullSpace(ratings.store, list(ratings.facets), {}))


def compute_dense_null_space(codes):
    """Return a basis of the design matrix's null space by SVD, split into [element, vector] for each facet."""
    indicators = [np.eye(facet_codes.max() + 1)[facet_codes] for facet_codes in codes]
    basis = scipy.linalg.null_space(np.hstack(indicators), 1e-9)
    return np.split(basis, np.cumsum([indicator.shape[1] for indicator in indicators])[:-1])


@settings(max_examples=400)
@given(st.integers(2, 4), st.integers(2, 9), st.integers(2, 45), st.integers(0, 10**6))
def test_subsets_and_linking_ratings_match_dense_null_space(facet_count, element_count, rating_count, seed):
    ratings = build_ratings(np.random.default_rng(seed).integers(0, element_count, (rating_count, facet_count)))
    subsets = find_rating_subsets(ratings)
    codes = {name: facet.codes for name, facet in ratings.facets.items()}
    bases = compute_dense_null_space(codes.values())
    for name, basis in zip(codes, bases, strict=True):
        labels = subsets.labels_by_facet.get(name, np.ones(len(basis)))
        is_comparable = np.abs(basis[:, None] - basis).sum(axis=2) < 1e-7
        assert (is_comparable == (labels[:, None] == labels)).all()

    linked_codes = [
        np.array([*facet_codes, *(rating[name] for rating in subsets.linking_ratings)])
        for name, facet_codes in codes.items()
    ]
    nullity = bases[0].shape[1]
    linked_nullity = compute_dense_null_space(linked_codes)[0].shape[1]
    assert nullity - linked_nullity == len(subsets.linking_ratings)
    assert subsets.is_linking_complete == (linked_nullity == facet_count - 1)


def test_subsets_are_found_when_every_contrast_differs_in_two_facets():
    """Each person has two items with different raters: an odd one for item 0, and an even one for item 1."""
    raters = np.random.default_rng(0).integers(0, 300, (30_000, 2)) * 2 + [1, 0]
    rows = np.column_stack([np.arange(30_000).repeat(2), np.tile([0, 1], 30_000), raters.ravel()])
    labels_by_facet = find_rating_subsets(build_ratings(rows)).labels_by_facet
    assert {name: labels.max() for name, labels in labels_by_facet.items()} == {"item": 2, "rater": 2}
    assert (labels_by_facet["rater"][::2] == labels_by_facet["rater"][0]).all()

    rows[-2:, 2] = [0, 1]  # the last person alone links the design
    assert not find_rating_subsets(build_ratings(rows)).labels_by_facet


def test_least_squares_is_deferred_until_contrasts_outnumber_elements(monkeypatch):
    """With 4,000 items and 4,000 raters, almost every contrast differs in both facets."""
    lsqr = scipy.sparse.linalg.lsqr
    shapes = []

    def record_lsqr(matrix, *arguments, **options):
        shapes.append(matrix.shape)
        return lsqr(matrix, *arguments, **options)

    monkeypatch.setattr(scipy.sparse.linalg, "lsqr", record_lsqr)
    ratings = build_ratings(np.random.default_rng(0).integers(0, [500, 4000, 4000], (100_000, 3)))
    assert not find_rating_subsets(ratings).labels_by_facet
    assert min(contrast_count / element_count for contrast_count, element_count in shapes) > 2


@pytest.mark.parametrize("method", ["jmle", "em", "mcmc"])
def test_disconnected_panels_are_reported_with_intervals_that_cover_truth(simulate_ratings, method, tmp_path):
    frame, true_measures = simulate_ratings(persons=300, raters=6, panels=2, gap=1.2, rater_sd=0.0)
    fit = fr.fit(frame, method=method, out=tmp_path)
    raters = fit.table("rater")
    persons = fit.table("person")
    assert raters["subset"].to_list() == [1, 2] * 3
    assert persons["subset"].to_list() == [1, 2] * 150
    assert fit.table("item")["subset"].to_list() == [1] * 4
    assert ((raters["lower"] < 0) & (raters["upper"] > 0)).all()
    assert ((persons["lower"] < true_measures["person"]) & (persons["upper"] > true_measures["person"])).mean() > 0.92
    assert repr(fit).startswith("NOT LINKED")
    assert repr(fr.load(tmp_path)) == repr(fit)
    if method == "jmle":
        assert_allclose(raters["subset", "measure"].group_by("subset").mean()["measure"], 0, atol=1e-5)
        assert "centred separately" in repr(fit)

    linking_ratings = fit.bridges().cast(pl.Int64).with_columns(score=pl.lit(1, pl.Int64))
    assert "LINKED" not in repr(fr.fit(pl.concat([frame, linking_ratings]), method="em"))


def test_one_anchor_per_panel_links_design(simulate_ratings):
    frame = simulate_ratings(panels=2)[0]
    assert "LINKED" not in repr(fr.fit(frame, method="em", anchors={"rater": {0: 0.1, 1: 0.3}}))
    assert "LINKED" not in repr(fr.fit(frame, method="jmle", anchors={"person": {0: 0.1, 1: 0.3}}))


def test_jmle_centers_panel_without_anchor(simulate_ratings):
    measures = fr.fit(simulate_ratings(panels=2)[0], method="jmle", anchors={"rater": {0: 0.4}}).table("rater")[
        "measure"
    ]
    assert_allclose([measures[0], measures[1] + measures[3]], [0.4, 0], atol=1e-5)


def test_extreme_person_does_not_link_panels_in_jmle(simulate_ratings):
    extreme_ratings = pl.DataFrame({"person": 99, "item": 0, "rater": [0, 1], "score": 3}).cast(pl.Int64)
    frame = pl.concat([simulate_ratings(panels=2)[0], extreme_ratings])
    assert fr.fit(frame, method="jmle").table("rater")["subset"].to_list() == [1, 2, 1, 2]


def test_centering_nested_facet_preserves_locations(simulate_ratings):
    frame = simulate_ratings(seed=2)[0].with_columns(task=pl.col("item") // 2)
    expected_fit = fr.fit(frame, method="jmle")
    nested_fit = fr.fit(frame, method="jmle", facet="task")
    assert nested_fit.table("item")["subset"].to_list() == [1, 1, 2, 2]
    difficulties = nested_fit.table("item")["measure"] + nested_fit.table("task")["measure"].gather([0, 0, 1, 1])
    assert_allclose(difficulties, expected_fit.table("item")["measure"], atol=1e-4)
    assert_allclose(nested_fit.table("person")["measure"], expected_fit.table("person")["measure"], atol=1e-4)
