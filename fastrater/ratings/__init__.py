"""Read ratings from files, data frames or arrays, and sort them into the compact store that the estimators use."""

from fastrater.ratings.encoding import Facet
from fastrater.ratings.formats.netflix import submission
from fastrater.ratings.input_summary import InputSummary
from fastrater.ratings.ratings import Ratings
from fastrater.ratings.reader import ReadOptions, as_ratings, check_read_keywords, read, read_table
from fastrater.ratings.scale import Scale
from fastrater.ratings.store import Store
from fastrater_kernels.store import MISSING

__all__ = [
    "MISSING",
    "Facet",
    "InputSummary",
    "Ratings",
    "ReadOptions",
    "Scale",
    "Store",
    "as_ratings",
    "check_read_keywords",
    "read",
    "read_table",
    "submission",
]
