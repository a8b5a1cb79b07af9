import hashlib

import numpy as np
import pytest

from bench.netflix_data import SCORE_PROBABILITIES, generate_ratings


@pytest.fixture(scope="module")
def ratings():
    return generate_ratings(50_000, seed=0)


def test_output_matches_pinned_digest(ratings):
    """The figures in docs/benchmarks.md are comparable only while the generator's output is unchanged."""
    arrays = (ratings.person, ratings.item, ratings.score, ratings.is_test)
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    assert digest == "0a46755725234c415e9e65b88e51e973a122ec0cf58cfb9b4b596ce905c88619"
    assert ratings.expected_score.mean() == pytest.approx(3.5682996823203017, rel=1e-9)


def test_pairs_are_unique_and_scores_follow_target_distribution(ratings):
    assert np.unique([ratings.person, ratings.item], axis=1).shape == (2, 50_000)
    np.testing.assert_allclose(np.bincount(ratings.score)[1:] / 50_000, SCORE_PROBABILITIES, atol=0.015)


def test_small_rating_count_raises_value_error():
    with pytest.raises(ValueError, match="rating_count must be at least 20000, got 100"):
        generate_ratings(100, seed=0)
