"""The statements of a Facets specification, and their parser. The data lines are left unparsed.

Facets are numbered from 1. A position is an index from 0 into the elements of a data line. `Entered` relates the two.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, takewhile

from fastrater.errors import InputError
from fastrater.ratings.formats.facets.lexer import INTEGER_PATTERN, Line, parse_range, read_lines
from fastrater.ratings.formats.files import InputFile
from fastrater.ratings.limits import MAX_FACETS
from fastrater.ratings.text import quote_value

# These control only what Facets prints, or when it stops iterating.
_IGNORED_KEYWORDS = frozenset(
    """anchorfile arrange ascii barchart batch beep bias boxshow convergence csv fair graphfile hardware heading
    interrater iterations juxtapose lefthand newton omit output ptbiserial qm query residualfile scorefile simulated
    subset t3onscreen t4maximum t8nbc tables title totalscore unexpected usort vertical whexact winsteps write
    yardstick zscore""".split()  # noqa: SIM905
)
_UNSUPPORTED_KEYWORDS = frozenset({"center", "elements", "negative", "null", "replication"})
_MIN_KEYWORD_PREFIX_LENGTH = 3
_MAX_REPORTED_ERRORS = 5
_EXTREME_SCORE_ADJUSTMENT = 0.3

_MODEL_TERM_PATTERN = re.compile(r"(\?|#|X|[0-9 -]+#?)B?", re.IGNORECASE)
_BINARY_DATA_SUFFIX_PATTERN = re.compile(r"\.(xls[xm]?|rda|rdata|sav|dta|sas7bdat)$")


@dataclass
class RatingScale:
    """A `Rating scale` statement, or the scale code of a model."""

    line: Line
    max_score: int  # higher scores are missing
    keeps_unused_categories: bool
    is_shared: bool = False  # "General": all models that name the scale have the same thresholds
    anchors: dict[int, float] = field(default_factory=dict)  # category -> the threshold below it

    @classmethod
    def from_code(cls, line: Line, code: str) -> RatingScale | None:
        """Parse `D`, `R`, `Rn` or `RnK`. Return None for any other code."""
        match = re.fullmatch(r"D|R([0-9]{1,3})?(K)?", code.upper())
        if match is None:
            return None
        max_score = 1 if match[0] == "D" else int(match[1] or 9)
        return cls(line, max_score, keeps_unused_categories=bool(match[2]))

    @classmethod
    def parse(cls, line: Line, fields: list[str]) -> RatingScale:
        """Parse `name, code, General or Specific, Keep or Ordinal`."""
        _, code, *options = _pad_fields(fields, 2)
        initials = {option[0].upper() for option in options if option}
        scale = cls.from_code(line, code)
        if scale is None or initials - set("GSKO"):
            raise line.make_error(
                "write a name, then D, Rn or RnK, then optionally General or Specific, and Keep or Ordinal."
            )
        scale.keeps_unused_categories |= "K" in initials
        scale.is_shared = "S" not in initials
        return scale

    def add_category(self, line: Line) -> None:
        """Parse `category = label, threshold, A`, and record the threshold if `A` anchors it."""
        category, _, threshold, anchor_flag, *recoding = _pad_fields(line.split_fields(), 4)
        if any(recoding) or anchor_flag.upper() not in ("", "A") or not re.fullmatch(INTEGER_PATTERN, category):
            raise line.make_error("write `category = label, threshold, A`. Recoding is not supported: recode the data.")
        if anchor_flag:
            self.anchors[int(category)] = line.parse_float(threshold, 0.0)


@dataclass
class ModelStatement:
    """One entry of `Models`. Each list has one value per position."""

    line: Line
    element_ranges: list[range | None]  # the elements that the model matches; None for all
    varies_thresholds: list[bool]  # `#`: each element has its own thresholds
    is_ignored: list[bool]  # `X`
    scale_name: str  # case-folded: a scale code, "m" for missing, or the name of a `Rating scale`
    weight: float

    @classmethod
    def parse(cls, line: Line, fields: list[str], facet_count: int) -> ModelStatement:
        """Parse `facet_count` terms, a scale and an optional weight. A term's suffix `B` (bias analysis) is ignored."""
        field_count = facet_count + 2
        *terms, scale_name, weight = _pad_fields(fields, field_count)[:field_count]
        selectors = [term.upper().removesuffix("B") for term in terms]
        element_ranges = [parse_range(selector.removesuffix("#")) for selector in selectors]
        for term, selector, elements in zip(terms, selectors, element_ranges, strict=True):
            if elements is None and selector not in ("?", "#", "X"):
                raise line.make_error(
                    f"the term {quote_value(term)} is not supported. Each of the {facet_count} facets takes ?, #, X, "
                    "an element's number or a range, optionally followed by B."
                )
        if any(fields[field_count:]):
            raise line.make_error(f"a model has {facet_count} terms, a scale and optionally a weight.")
        return cls(
            line,
            element_ranges,
            varies_thresholds=[selector.endswith("#") for selector in selectors],
            is_ignored=[selector == "X" for selector in selectors],
            scale_name=scale_name.casefold(),
            weight=line.parse_float(weight, 1.0, minimum=0),
        )


@dataclass
class ElementStatement:
    """One line of `Labels`, which describes an element or a range of elements."""

    numbers: range
    label: str
    value: float  # NaN if absent
    weight: float  # NaN if absent


@dataclass
class FacetLabels:
    """One facet's section of `Labels`."""

    line: Line
    name: str
    code: str  # "A" anchors the elements that have a value; "D" (dummy) fixes all elements at 0; or ""
    elements: list[ElementStatement] = field(default_factory=list)

    @classmethod
    def parse(cls, line: Line, fields: list[str]) -> FacetLabels:
        """Parse the section's first line: `number, name, code`."""
        facet_number, name, code = _pad_fields(fields, 3)[:3]
        if code.upper() not in ("", "A", "D"):
            raise line.make_error(
                f"the code {quote_value(code)} is not supported: only A, for anchors, and D, for a dummy facet."
            )
        return cls(line, name or f"facet {facet_number}", code.upper())

    @property
    def is_dummy(self) -> bool:
        """Whether the facet only classifies ratings, and has no measures."""
        return self.code == "D"

    def add_element(self, line: Line) -> None:
        """Parse `number or range = label, value, group, weight`."""
        range_text, label, value, _, weight, *extra_fields = _pad_fields(line.split_fields(), 5)
        numbers = parse_range(range_text)
        if numbers is None or any(extra_fields):
            raise line.make_error("write `number = label, value, group, weight`, or a range; and end the facet with *.")
        element = ElementStatement(numbers, label, line.parse_float(value), line.parse_float(weight, minimum=0))
        self.elements.append(element)


@dataclass
class Specification:
    """The content of a specification file, with the defaults of Facets for absent statements."""

    file: InputFile
    facet_count: int = 2
    keyword_lines: dict[str, Line] = field(default_factory=dict)  # each keyword's last occurrence
    positive_facets: list[int] = field(default_factory=lambda: [1])
    noncentered_facets: list[int] = field(default_factory=lambda: [1])
    facet_order: list[int] = field(default_factory=list)  # `Entered`: the facet at each position
    implicit_elements: dict[int, range] = field(default_factory=dict)  # `Dvalues`: position -> omitted elements
    models: list[ModelStatement] = field(default_factory=list)
    scales: dict[str, RatingScale] = field(default_factory=dict)  # by case-folded name
    labels: dict[int, FacetLabels] = field(default_factory=dict)  # by facet number
    missing_codes: list[str] = field(default_factory=list)
    units: tuple[float, float] | None = None  # `Umean`: the origin, and the units per logit
    data_lines: Iterator[Line] = field(default_factory=lambda: iter(()))

    def resolve_scale(self, model: ModelStatement) -> RatingScale | None:
        """Return the scale of `model`, or None if its code is `M`, which makes its observations missing."""
        scale = self.scales.get(model.scale_name) or RatingScale.from_code(model.line, model.scale_name)
        if scale is None and model.scale_name != "m":
            raise model.line.make_error(
                f"the scale {quote_value(model.scale_name)} is not supported. "
                "Write D, Rn, RnK, M or the name of a `Rating scale`."
            )
        return scale


def parse_specification(file: InputFile) -> Specification:
    """Parse the statements of `file`. One InputError reports the first few errors together."""
    return _SpecificationParser(file).parse()


class _SpecificationParser:
    """A parser with one line of lookahead, which records an error and continues at the next statement."""

    def __init__(self, file: InputFile) -> None:
        self._specification = Specification(file)
        self._errors: list[InputError] = []
        self._lines = read_lines(file)
        self._lookahead = next(self._lines, None)
        self._handlers: dict[str, Callable[[Line, list[str]], None]] = {
            "data": self._parse_data,
            "delements": self._parse_delements,
            "dvalues": self._parse_dvalues,
            "entered": self._parse_entered,
            "facets": self._parse_facets,
            "glabels": self._parse_glabels,
            "labels": self._parse_labels,
            "missing": self._parse_missing,
            "models": self._parse_models,
            "noncenter": self._parse_noncenter,
            "positive": self._parse_positive,
            "ratingscale": self._parse_rating_scale,
            "umean": self._parse_umean,
            "xtreme": self._parse_xtreme,
        }

    def parse(self) -> Specification:
        """Consume all statements, and return the validated specification."""
        while len(self._errors) < _MAX_REPORTED_ERRORS and (line := self._consume_line()):
            if line.text != "*":
                with self._record_error():
                    self._parse_statement(line)
        if self._errors:
            raise InputError("\n".join(map(str, self._errors[:_MAX_REPORTED_ERRORS])))

        specification = self._specification
        _check_required_statements(specification)
        if not specification.facet_order:
            specification.facet_order = list(range(1, specification.facet_count + 1))
        return specification

    @contextmanager
    def _record_error(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._errors.append(error)

    def _consume_line(self) -> Line | None:
        line = self._lookahead
        self._lookahead = next(self._lines, None)
        return line

    def _consume_list(self, is_entry: Callable[[Line], bool] = lambda line: line.text[0].isdigit()) -> list[Line]:
        """Consume and return the entries of a list, which ends at a line `*` or at the next keyword."""
        entries = []
        while (line := self._lookahead) and (line.text == "*" or is_entry(line)):
            self._consume_line()
            if line.text == "*":
                break
            entries.append(line)
        return entries

    def _parse_statement(self, line: Line) -> None:
        keyword_text, *values = line.split_fields()
        while values and not values[-1]:
            values.pop()
        word = re.sub("[^a-z0-9]", "", keyword_text.lower())
        keywords = _match_keywords(word, [*self._handlers, *_UNSUPPORTED_KEYWORDS, *_IGNORED_KEYWORDS])
        if word and keywords and _IGNORED_KEYWORDS.issuperset(keywords):
            return
        if len(keywords) != 1 or keywords[0] not in self._handlers:
            self._consume_list()
            raise line.make_error(
                "this keyword is not supported, and it could change the estimates. Remove it if it does not."
            )
        self._specification.keyword_lines[keywords[0]] = line
        self._handlers[keywords[0]](line, values)

    def _parse_facet_numbers(
        self, line: Line, values: list[str], minimum: int = 1, maximum: int | None = None
    ) -> list[int]:
        """Parse numbers and ranges from `minimum` to `maximum`, which is by default the facet count."""
        maximum = maximum or self._specification.facet_count
        ranges = [parse_range(part) for value in values for part in value.split()]
        valid_ranges = [numbers for numbers in ranges if numbers and minimum <= numbers[0] and numbers[-1] <= maximum]
        if not ranges or len(valid_ranges) < len(ranges):
            raise line.make_error(
                f"expected numbers from {minimum} to {maximum}. `Facets =` must come before this line."
            )
        return list(chain.from_iterable(valid_ranges))

    def _parse_facets(self, line: Line, values: list[str]) -> None:
        dependent_keywords = {"models", "labels", "entered", "dvalues", "positive", "noncenter"}
        if self._specification.keyword_lines.keys() & dependent_keywords:
            raise line.make_error("it must come before the lines that number the facets.")
        self._specification.facet_count = self._parse_facet_numbers(line, values, maximum=MAX_FACETS - 1)[0]

    def _parse_positive(self, line: Line, values: list[str]) -> None:
        self._specification.positive_facets = self._parse_facet_numbers(line, values, minimum=0)

    def _parse_noncenter(self, line: Line, values: list[str]) -> None:
        self._specification.noncentered_facets = self._parse_facet_numbers(line, values, minimum=0)

    def _parse_entered(self, line: Line, values: list[str]) -> None:
        facet_count = self._specification.facet_count
        facet_order = self._parse_facet_numbers(line, values, minimum=0)
        if sorted(facet_order) != list(range(1, facet_count + 1)):
            raise line.make_error(f"only an order of the facets 1 to {facet_count}, each once, is supported.")
        self._specification.facet_order = facet_order

    def _parse_dvalues(self, line: Line, values: list[str]) -> None:
        entries = [(line, values)] if values else [(entry, entry.split_fields()) for entry in self._consume_list()]
        for entry, fields in entries:
            elements = parse_range(fields[1]) if len(fields) == 2 else None
            if elements is None:
                raise entry.make_error(
                    "only a position with an element's number or a range, as in `3, 1-5`, is supported."
                )
            position = self._parse_facet_numbers(entry, fields[:1])[0] - 1
            self._specification.implicit_elements[position] = elements

    def _parse_models(self, line: Line, values: list[str]) -> None:
        entries = [(line, values)] if values else []
        entries += [(entry, entry.split_fields()) for entry in self._consume_list(_is_model_line)]
        for entry, fields in entries:
            with self._record_error():
                self._specification.models.append(ModelStatement.parse(entry, fields, self._specification.facet_count))

    def _parse_rating_scale(self, line: Line, values: list[str]) -> None:
        category_lines = self._consume_list()
        scale = RatingScale.parse(line, values)
        self._specification.scales[values[0].casefold()] = scale
        for category_line in category_lines:
            with self._record_error():
                scale.add_category(category_line)

    def _parse_labels(self, line: Line, values: list[str]) -> None:
        """Parse one list per facet. The first list may start on the keyword's line."""
        section = [line] if values and values[0].isdigit() else []
        section += self._consume_list()
        while section:
            header_line, *element_lines = section
            fields = values if header_line is line else header_line.split_fields()
            with self._record_error():
                labels = FacetLabels.parse(header_line, fields)
                facet_number = self._parse_facet_numbers(header_line, fields[:1])[0]
                self._specification.labels[facet_number] = labels
                for element_line in element_lines:
                    labels.add_element(element_line)
            section = self._consume_list()

    def _parse_glabels(self, line: Line, values: list[str]) -> None:
        """Skip the group labels, which do not affect the estimates."""
        self._consume_list()

    def _parse_missing(self, line: Line, values: list[str]) -> None:
        self._specification.missing_codes = values

    def _parse_umean(self, line: Line, values: list[str]) -> None:
        mean, scale = _pad_fields(values, 2)[:2]
        self._specification.units = (line.parse_float(mean, 0.0), line.parse_float(scale, 1.0, minimum=1e-6))

    def _parse_xtreme(self, line: Line, values: list[str]) -> None:
        adjustment = line.parse_float(values[0] if values else "", _EXTREME_SCORE_ADJUSTMENT)
        if adjustment != _EXTREME_SCORE_ADJUSTMENT:
            raise line.make_error(f"extreme scores are always adjusted by {_EXTREME_SCORE_ADJUSTMENT}.")

    def _parse_delements(self, line: Line, values: list[str]) -> None:
        if "".join(values).upper() not in ("", "N"):
            raise line.make_error("the data must give elements by number.")

    def _parse_data(self, line: Line, values: list[str]) -> None:
        """Take the data from the files that `values` name or, without any, from all remaining lines."""
        if not values:
            self._specification.data_lines = chain([self._lookahead] if self._lookahead else [], self._lines)
            self._lookahead = None
            self._lines = iter(())
            return
        file_names = [name.strip() for name in ",".join(values).split("+")]
        if any(_BINARY_DATA_SUFFIX_PATTERN.search(name.lower()) for name in file_names):
            raise line.make_error("the data must be in a text file. Save them as CSV, or fit the table itself.")
        files = [line.open_relative_file(name) for name in file_names]
        self._specification.data_lines = chain.from_iterable(map(read_lines, files))


def _match_keywords(word: str, keywords: list[str]) -> list[str]:
    """Return the keywords that share the longest prefix with `word`, since Facets accepts abbreviations."""
    prefix_lengths = {keyword: _count_common_prefix(keyword, word) for keyword in keywords}
    max_length = max(prefix_lengths.values())
    return [
        keyword
        for keyword, length in prefix_lengths.items()
        if length == max_length and length >= min(len(word), len(keyword), _MIN_KEYWORD_PREFIX_LENGTH)
    ]


def _count_common_prefix(first: str, second: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second, strict=False)))


def _is_model_line(line: Line) -> bool:
    return not line.text[0].isalpha() or _MODEL_TERM_PATTERN.fullmatch(line.split_fields()[0]) is not None


def _pad_fields(fields: list[str], min_count: int) -> list[str]:
    return fields + [""] * (min_count - len(fields))


def _check_required_statements(specification: Specification) -> None:
    absent_statements = []
    if not specification.models:
        absent_statements.append("`Models =`")
    if "data" not in specification.keyword_lines:
        absent_statements.append("`Data =`")
    for facet_number in range(1, specification.facet_count + 1):
        if facet_number not in specification.labels:
            absent_statements.append(f"`Labels =` for facet {facet_number}")
    if absent_statements:
        raise InputError(f"The specification {specification.file.name} has no {' and no '.join(absent_statements)}.")
