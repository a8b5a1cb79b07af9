"""Simulate ratings with known parameters in plain NumPy, so that the data do not depend on the code under test.

Every generator has seed 0. The recorded results depend on the order of the random draws.
"""

import uuid
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from bench.adapters.protocol import Columns

THRESHOLDS = np.array([-1.5, -0.5, 0.5, 1.5])  # five categories

CRITERION_COUNT = 4
MODEL_JUDGE_COUNT = 6
SAMPLES_PER_JUDGE = 3
HUMAN_RATED_FRACTION = 0.02
OUTPUT_EFFECT_SD = 0.7

_CHUNK_SIZE = 100_000


def sample_scores(rng: np.random.Generator, step_logits: np.ndarray) -> np.ndarray:
    """Return a category [rating], from 0, under the adjacent-category model.

    Args:
        step_logits: [rating, step], log(P(k) / P(k - 1)) for k from 1.
    """
    weights = np.exp(np.cumsum(step_logits, axis=1))
    upper_tail_probabilities = np.cumsum(weights[:, ::-1], axis=1) / (1 + weights.sum(axis=1, keepdims=True))
    return (rng.random((len(weights), 1)) < upper_tail_probabilities).sum(axis=1).astype(np.int8)


class Design(NamedTuple):
    """A balanced design, in which `raters_per_person` raters score each person on every item."""

    person_count: int
    item_count: int
    rater_count: int = 1
    raters_per_person: int = 1


def simulate_design(design: Design) -> Columns:
    """Simulate a many-facet Rasch model, or with one rater a generalised partial credit model.

    The rows are in person order. The generating measures are in `true_person` and, with raters, `true_rater`.
    """
    person_count, item_count, rater_count, raters_per_person = design
    rng = np.random.default_rng(0)
    ability = rng.normal(0, 1, person_count)
    difficulty = rng.normal(0, 0.5, item_count)
    severity = rng.normal(0, 0.5, rater_count)
    slope = np.ones(item_count)
    thresholds = np.tile(THRESHOLDS, (item_count, 1))
    if rater_count == 1:
        slope = rng.lognormal(0, 0.3, item_count)
        thresholds = rng.normal(thresholds, 0.3)

    person, item, slot = np.indices((person_count, item_count, raters_per_person), np.int32).reshape(3, -1)
    rater = _assign_raters(rng, design)[person, slot]
    location = ability[person] - difficulty[item] - severity[rater]
    score = sample_scores(rng, slope[item, None] * (location[:, None] - thresholds[item]))

    columns = {"person": person, "item": item, "score": score, "true_person": ability}
    return columns if rater_count == 1 else columns | {"rater": rater, "true_rater": severity}


def _assign_raters(rng: np.random.Generator, design: Design) -> np.ndarray:
    """Return rater indices [person, slot], as cumulative random increments modulo `rater_count`.

    A person's increments sum to at most `rater_count`, so that person's raters are distinct.
    """
    max_increment = design.rater_count // design.raters_per_person
    increments = rng.integers(1, max_increment + 1, (design.person_count, design.raters_per_person))
    offset = rng.integers(design.rater_count, size=(design.person_count, 1))
    return ((offset + increments.cumsum(axis=1)) % design.rater_count).astype(np.int32)


def simulate_leaderboard(system_count: int, prompt_count: int) -> Columns:
    """Simulate scores from 1 to 10 for each system's output on each prompt. Systems are persons, and prompts items.

    On each criterion, every model judge scores an output SAMPLES_PER_JUDGE times, and a human (the last rater) scores
    HUMAN_RATED_FRACTION of the outputs once. All ratings of an output share a random effect with OUTPUT_EFFECT_SD.
    """
    rater_count = MODEL_JUDGE_COUNT + 1
    human_slot = MODEL_JUDGE_COUNT * SAMPLES_PER_JUDGE
    rng = np.random.default_rng(0)
    ability = rng.normal(1.5, 0.6, system_count)
    difficulty = rng.normal(0, 0.6, prompt_count)
    difficulty -= difficulty.mean()
    severity = rng.normal(0, 0.4, rater_count)
    severity -= severity.mean()
    criterion_difficulty = np.linspace(-0.3, 0.3, CRITERION_COUNT)
    thresholds = np.tile(np.linspace(-3, 3, 9), (rater_count, 1))
    thresholds[0] = [-3, -3, -2.5, -2.5, -2, -2, 1.5, 6.5, 7]  # the first judge scores almost only 7 and 8

    item, criterion, slot = np.indices((prompt_count, CRITERION_COUNT, human_slot + 1), np.int16).reshape(3, -1)
    system_columns = []
    for system in range(system_count):
        is_rated = (slot < human_slot) | (rng.random(prompt_count) < HUMAN_RATED_FRACTION)[item]
        codes = {"item": item[is_rated], "criterion": criterion[is_rated], "rater": slot[is_rated] // SAMPLES_PER_JUDGE}
        output_quality = ability[system] - difficulty + rng.normal(0, OUTPUT_EFFECT_SD, prompt_count)
        location = output_quality[codes["item"]] - criterion_difficulty[codes["criterion"]] - severity[codes["rater"]]
        score = 1 + sample_scores(rng, location[:, None] - thresholds[codes["rater"]])
        system_columns.append(codes | {"person": np.full(len(score), system, np.int16), "score": score})
    columns = {name: np.concatenate([part[name] for part in system_columns]) for name in system_columns[0]}
    return columns | {"true_person": ability}


class DataShape(NamedTuple):
    """An atypical data layout, to expose stages that are fast only on balanced, sorted data.

    A facet's size is its element count if it is an int, and its number of elements per rating if it is a float.
    """

    person_size: float = 1 / 8
    item_size: float = 4
    rater_size: float = 1_000
    category_count: int = 5
    extra_facets: tuple[tuple[str, int], ...] = ()  # name, element count
    first_person_fraction: float = 0.0  # the fraction of all ratings that belong to person 0
    has_text_ids: bool = False  # long string ids, and rows in random order
    is_wide: bool = False  # one column per item

    @property
    def read_options(self) -> dict[str, Any]:
        """The keyword arguments that `fastrater.read` needs for this layout."""
        return {"facet": [name for name, _ in self.extra_facets], "wide": "item" if self.is_wide else None}


DATA_SHAPES = {
    "standard": DataShape(),
    "10 ratings per rater": DataShape(rater_size=1 / 10),
    "10 ratings per item": DataShape(person_size=1 / 20, item_size=1 / 10, rater_size=50),
    "1 rating per person": DataShape(person_size=1.0, item_size=10, rater_size=200),
    "one person with 50% of ratings": DataShape(item_size=2_000, first_person_fraction=0.5),
    "scores 0 to 100": DataShape(category_count=101),
    "text ids, shuffled": DataShape(has_text_ids=True),
    "3 additional facets": DataShape(extra_facets=(("site", 30), ("day", 365), ("form", 5_000))),
    "wide, 20 items": DataShape(person_size=1 / 20, item_size=20, is_wide=True),
}


def simulate_shape(shape: DataShape, rating_count: int) -> pl.DataFrame:
    """Simulate `rating_count` ratings from a many-facet Rasch model, in the layout `shape`."""
    rng = np.random.default_rng(0)
    sizes = {"person": shape.person_size, "item": shape.item_size, "rater": shape.rater_size} | dict(shape.extra_facets)
    element_counts = {
        facet: round(size * rating_count) if isinstance(size, float) else size for facet, size in sizes.items()
    }
    codes = {facet: rng.integers(count, size=rating_count) for facet, count in element_counts.items()}
    row_indices = np.arange(rating_count)
    is_first_person = row_indices < shape.first_person_fraction * rating_count
    codes["person"] = np.where(is_first_person, 0, row_indices * element_counts["person"] // rating_count)
    if shape.is_wide:
        codes["item"] = row_indices % element_counts["item"]
        codes["rater"] = codes["rater"][codes["person"]]

    person_sd = 1 if shape.category_count == 5 else 0.2  # with an SD of 1, a long scale has only extreme scores
    location = np.zeros(rating_count)
    for facet, facet_codes in codes.items():
        sd = person_sd if facet == "person" else person_sd / 2
        location += rng.normal(0, sd, element_counts[facet])[facet_codes]
    thresholds = np.linspace(-1.5, 1.5, shape.category_count - 1)
    location_chunks = np.array_split(location, rating_count // _CHUNK_SIZE + 1)
    score = np.concatenate([sample_scores(rng, chunk[:, None] - thresholds) for chunk in location_chunks])

    frame = pl.DataFrame(codes | {"score": score})
    if shape.has_text_ids:
        person_ids = pl.Series([str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(element_counts["person"])])
        rater_id = pl.format("marker.{}@example.org", "rater")
        frame = frame.with_columns(person=person_ids.gather(codes["person"]), rater=rater_id)
        frame = frame.sample(fraction=1, shuffle=True, seed=0)
    return frame.pivot("item", index=["person", "rater"], values="score") if shape.is_wide else frame
