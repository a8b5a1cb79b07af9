"""Generate rating designs: which raters rate which persons on which items."""

import math

import numpy as np

from fastrater.errors import InputError, check_choice, check_count, format_option
from fastrater.ratings.limits import check_table_size

DESIGNS = ("complete", "judge-pair", "person-pair", "rotating", "linked")
_PERSONS_PER_LINKING_PERSON = 10  # in a linked design, one person in this many is rated by every rater


def generate_design(
    design: str,
    person_count: int,
    item_count: int,
    rater_count: int,
    panel_size: int | None,
    items_per_person: int | None,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Return a column of 1-based ids [rating] for each facet.

    Args:
        design: one of `DESIGNS`, which `simulate` documents.
        rater_count: 0 omits the rater column.
        panel_size: the number of raters per performance (a person's work on one item). None is the design's default.
        items_per_person: None means every item.
    """
    check_choice("design", design, DESIGNS)
    if design == "complete" and panel_size is not None:
        raise InputError(
            f"In a complete design every rater rates every performance. To use {format_option('panel', panel_size)}, "
            f"choose another design, such as {format_option('design', 'judge-pair')}."
        )
    if design != "complete" and rater_count < 2:
        raise InputError(f"{format_option('design', design)} needs at least 2 raters, not {rater_count}.")
    max_panel_size = max(rater_count, 1)
    if panel_size is None:
        panel_size = {"complete": max_panel_size, "linked": 1}.get(design, 2)
    if items_per_person is None:
        items_per_person = item_count
    check_count("panel", panel_size, 1, max_panel_size)
    check_count("items_each", items_per_person, 1, item_count)
    linking_person_count = math.ceil(person_count / _PERSONS_PER_LINKING_PERSON) if design == "linked" else 0
    # The counts may be NumPy integers, whose products can overflow.
    person_rater_count = int(person_count) * int(panel_size) + linking_person_count * int(rater_count - panel_size)
    check_table_size(int(items_per_person) * person_rater_count, 4)

    # These three arrays broadcast to [person, item of the person, rater of the panel].
    persons = np.arange(person_count, dtype=np.int32)[:, None, None]
    items = _sample_subsets(person_count, item_count, items_per_person, rng)[..., None]
    raters: np.ndarray = np.arange(panel_size, dtype=np.int32)
    if design == "judge-pair":
        panels = _sample_subsets(person_count * items_per_person, rater_count, panel_size, rng)
        raters = panels.reshape(person_count, items_per_person, panel_size)
    elif design == "person-pair":
        raters = _sample_subsets(person_count, rater_count, panel_size, rng)[:, None]
    elif design != "complete":
        raters = (persons + raters) % rater_count
    blocks = [np.broadcast_arrays(persons, items, raters)]
    if linking_person_count:
        linking_persons = persons[:linking_person_count]
        remaining_raters = (linking_persons + np.arange(panel_size, rater_count, dtype=np.int32)) % rater_count
        blocks.append(np.broadcast_arrays(linking_persons, items[:linking_person_count], remaining_raters))
    facets = ("person", "item", "rater") if rater_count else ("person", "item")
    return {facet: np.concatenate([block[index].ravel() for block in blocks]) + 1 for index, facet in enumerate(facets)}


def _sample_subsets(subset_count: int, population_size: int, subset_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return [subset, member]: sorted samples without replacement from range(population_size).

    Large subsets are prefixes of random permutations. Small ones are drawn with replacement, and duplicates redrawn.
    """
    if subset_size == population_size:
        return np.broadcast_to(np.arange(population_size, dtype=np.int32), (subset_count, population_size))
    if 4 * subset_size > population_size:
        permutations = rng.permuted(np.tile(np.arange(population_size, dtype=np.int32), (subset_count, 1)), axis=1)
        return np.sort(permutations[:, :subset_size])
    subsets = np.sort(rng.integers(population_size, size=(subset_count, subset_size), dtype=np.int32))
    while (is_duplicate := subsets[:, 1:] == subsets[:, :-1]).any():
        subsets[:, 1:][is_duplicate] = rng.integers(population_size, size=np.count_nonzero(is_duplicate))
        is_redrawn = is_duplicate.any(axis=1)
        subsets[is_redrawn] = np.sort(subsets[is_redrawn])
    return subsets
