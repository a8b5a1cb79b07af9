"""The summary of an input: which rows and columns were used, and which were excluded."""

from dataclasses import dataclass, field

from fastrater.errors import format_option
from fastrater.ratings.text import format_values


@dataclass
class InputSummary:
    """Counts of the rows that were read, used and excluded, and the role of each column.

    The rows read are the rows used plus all excluded rows. Each cell of a wide table counts as one row.
    """

    source: str  # the name of the input, as messages show it
    read: int
    used: int
    left_out: dict[str, int] = field(default_factory=dict)  # reason -> row count
    copies: int | None = None  # ratings that duplicate another exactly; None until the store is built
    columns: dict[str, str] = field(default_factory=dict)  # facet name or "score" -> header
    ignored: list[str] = field(default_factory=list)  # the remaining headers
    collapsed_scores: list[str] = field(default_factory=list)  # unused scores that jmle removed from the scale

    def format_no_scores_error(self) -> str:
        """Return the error message for an input that has no score to fit."""
        if "score" in self.columns:
            return f"There are no scores in {self.source}: all of '{self.columns['score']}' is blank or missing."
        other_columns = f" The other columns are {format_values(self.ignored)}." if self.ignored else ""
        return (
            f"There is no 'score' column in {self.source}.{other_columns} "
            f"Name it with the {format_option('score')} option, or pass {format_option('wide', 'item')} or "
            f"{format_option('wide', 'rater')} if there is one column per item or per rater."
        )
