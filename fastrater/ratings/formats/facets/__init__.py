"""Specification files of the program Facets: lexer, parser, observations, and translation to ratings with a model."""

from fastrater.ratings.formats.facets.lexer import is_specification
from fastrater.ratings.formats.facets.translation import read_specification

__all__ = ["is_specification", "read_specification"]
