"""The layout of all terms' values in one flat array, as consecutive blocks of [element, slot]."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from fastrater.errors import InputError
from fastrater.model.specification import FacetTuple
from fastrater.model.terms import ROLES, Term

# A derived facet for items whose scales differ in length. Its code is the item's highest category.
SCALE_LENGTH_FACET = "scale length"


@dataclass(frozen=True)
class ElementSet:
    """The observed combinations of some facets' codes. A single facet has all its ids, even those without ratings."""

    category_counts: np.ndarray  # [element, category]
    cell_keys: np.ndarray | None = None  # [element], ascending, from `compute_cell_keys`; None for a single facet


@dataclass(frozen=True, eq=False)
class Block:
    """The terms that vary by the same facets. Each element has `width` values: location, slope, thresholds."""

    facets: FacetTuple
    terms: tuple[Term, ...]
    term_slots: tuple[slice, ...]  # each term's range within an element's values
    elements: ElementSet
    start: int  # the index of its first value in the flat array

    @property
    def element_count(self) -> int:
        """The number of elements."""
        return len(self.elements.category_counts)

    @property
    def width(self) -> int:
        """The number of values (slots) per element."""
        return self.term_slots[-1].stop

    @property
    def stop(self) -> int:
        """The index after its last value in the flat array."""
        return self.start + self.element_count * self.width

    @property
    def column_name(self) -> str:
        """The name of the store's column that holds each rating's element."""
        return ":".join(self.facets)

    @property
    def is_nested_in_persons(self) -> bool:
        """Whether each element belongs to one person."""
        return "person" in self.facets

    @property
    def is_auxiliary(self) -> bool:
        """Whether its terms do not enter the link. Auxiliary terms never share a block with others."""
        return self.terms[0].is_auxiliary

    @cached_property
    def rated_mask(self) -> np.ndarray:
        """Whether each element has at least one rating."""
        return self.elements.category_counts.sum(axis=1) > 0

    def get_view(self, flat: np.ndarray) -> np.ndarray:
        """Return this block's part of `flat` [..., value], as a view [..., element, slot]."""
        return flat[..., self.start : self.stop].reshape(*flat.shape[:-1], self.element_count, self.width)


class _BlockKey(NamedTuple):
    """The properties that the terms of one block have in common."""

    is_latent: bool
    facets: FacetTuple
    is_auxiliary: bool


@dataclass(frozen=True, eq=False)
class Layout:
    """The blocks of a model in one flat array: the structural blocks, and then the latent block.

    The latent block holds the person-level values that marginal estimators integrate out, as
    [person, latent_block.width]. The structural blocks hold all other values.
    """

    link: str
    threshold_count: int
    terms: tuple[Term, ...]
    facet_sizes: Mapping[str, int]  # the number of codes of each facet
    item_max_categories: np.ndarray | None  # [item], the highest category; None if all items have the full scale
    elements: Mapping[FacetTuple, ElementSet]

    @cached_property
    def blocks(self) -> list[Block]:
        """The shared blocks, then those nested in persons, each by ascending size, and last the latent block."""
        terms_by_key: dict[_BlockKey, list[Term]] = {}
        for term in sorted(self.terms, key=lambda term: list(ROLES).index(term.role)):
            facets = get_block_facets(term, self.item_max_categories is not None)
            terms_by_key.setdefault(_BlockKey(term.is_ability, facets, term.is_auxiliary), []).append(term)

        def get_sort_key(key: _BlockKey) -> tuple[bool, bool, int]:
            return key.is_latent, "person" in key.facets, len(self.elements[key.facets].category_counts)

        blocks: list[Block] = []
        for key in sorted(terms_by_key, key=get_sort_key):
            terms = tuple(terms_by_key[key])
            slot_counts = [int(self.threshold_count) if term.role == "thresholds" else 1 for term in terms]
            term_slots = tuple(slice(*bounds) for bounds in pairwise(accumulate(slot_counts, initial=0)))
            start = blocks[-1].stop if blocks else 0
            blocks.append(Block(key.facets, terms, term_slots, self.elements[key.facets], start))
        return blocks

    @property
    def latent_block(self) -> Block:
        """The block of person-level latent values: one element per person."""
        return self.blocks[-1]

    @property
    def structural_blocks(self) -> list[Block]:
        """Every block except the latent one."""
        return self.blocks[:-1]

    @property
    def structural_value_count(self) -> int:
        """The number of values, or of unconstrained parameters, in the structural blocks."""
        return self.latent_block.start

    @property
    def structural_slice(self) -> slice:
        """The structural blocks' range in the flat array."""
        return slice(0, self.latent_block.start)

    @property
    def latent_slice(self) -> slice:
        """The latent block's range in the flat array."""
        return slice(self.latent_block.start, self.latent_block.stop)

    @property
    def ability_term(self) -> Term:
        """The latent term that holds the persons' measures."""
        return next(term for term in self.latent_block.terms if term.is_ability)

    @cached_property
    def block_by_term(self) -> dict[Term, Block]:
        """The block that contains each term."""
        return {term: block for block in self.blocks for term in block.terms}

    def __len__(self) -> int:
        return self.latent_block.stop

    def get_term_slots(self, term: Term) -> slice:
        """Return the term's range within an element of its block."""
        block = self.block_by_term[term]
        return block.term_slots[block.terms.index(term)]

    def get_term_view(self, term: Term, flat: np.ndarray) -> np.ndarray:
        """Return the term's part of `flat` [..., value], as a view [..., element, slot]."""
        return self.block_by_term[term].get_view(flat)[..., self.get_term_slots(term)]

    def get_intercept_term(self, role: str) -> Term | None:
        """Return the role's term without facets, or None if there is none."""
        return next((term for term in self.terms if term.role == role and not term.facets), None)

    def compute_facet_codes(self, block: Block) -> dict[str, np.ndarray]:
        """Return the elements' codes [element] in each of the block's facets."""
        keys = np.arange(block.element_count) if block.elements.cell_keys is None else block.elements.cell_keys
        codes = np.unravel_index(keys, [self.facet_sizes[name] for name in block.facets]) if block.facets else ()
        return dict(zip(block.facets, codes, strict=True))

    def compute_max_categories(self, block: Block) -> np.ndarray:
        """Return each element's highest category [element], which is also its number of thresholds."""
        codes = self.compute_facet_codes(block)
        if self.item_max_categories is not None and "item" in codes:
            return self.item_max_categories[codes["item"]].astype(np.int64)
        return codes.get(SCALE_LENGTH_FACET, np.full(block.element_count, self.threshold_count))


def get_block_facets(term: Term, has_mixed_scale_lengths: bool) -> FacetTuple:
    """Return the facets of the term's block. Scales of different lengths never share thresholds."""
    if has_mixed_scale_lengths and term.role == "thresholds" and "item" not in term.facets:
        return (*term.facets, SCALE_LENGTH_FACET)
    return term.facets


def compute_cell_keys(codes: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """Return the row-major flat index of each combination of `codes` in an array of shape `sizes`."""
    if math.prod(sizes) >= 2**63:
        raise InputError(f"An interaction of facets with {' x '.join(map(str, sizes))} elements is too large.")
    return np.ravel_multi_index(tuple(codes), tuple(sizes))
