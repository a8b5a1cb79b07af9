"""The schema of fit.h5, format 1: every key of its JSON record, and the name of every array.

docs/file-format.md describes the format. Each stored key is a string literal beside the Python field that it maps to,
so renaming a field does not change the file. These stored values are also part of the format:

- the model's "family", a key of `families.registry`, and a term's "role" and "profile";
- the keys of "reading", which are the public keywords of `read`, and "source";
- the names after the prefixes "estimate_" (a term's name), "mark_" (an annotation) and "extra_" (a family's array).

The storage layer adds the key "shapes", and owns the groups "posterior" and "checkpoint".
"""

import json
from collections.abc import Mapping
from functools import partial

import numpy as np
import polars as pl

from fastrater.inference.metadata import FitMetadata, TrainingData, rebuild_store
from fastrater.inference.result import EstimationResult
from fastrater.inference.settings import Settings
from fastrater.model.layout import ElementSet, Layout
from fastrater.model.specification import Model
from fastrater.model.terms import Term
from fastrater.ratings import InputSummary, Scale
from fastrater.storage.fit_file import RUN_ID_KEY, FitFileContents, Record

_ESTIMATE_PREFIX = "estimate_"
_FAMILY_ARRAY_PREFIX = "extra_"
_ANNOTATION_PREFIX = "mark_"


def encode_fit(
    metadata: FitMetadata, result: EstimationResult, table_names: list[str], training_data: TrainingData | None
) -> FitFileContents:
    """Return the record and arrays of a finished fit."""
    contents = encode_metadata(metadata) | _encode_result(result) | FitFileContents({"tables": table_names}, {})
    return contents if training_data is None else contents | _encode_training_data(training_data)


def is_finished(record: Record) -> bool:
    """Return whether the record holds a result, rather than only the metadata of a run in progress."""
    return "outcome" in record


def is_converged(record: Record) -> bool:
    """Return whether the record holds a result that converged."""
    return is_finished(record) and record["outcome"]["converged"]


def get_stored_table_names(record: Record) -> list[str] | None:
    """Return the names of the CSV files that were written with the fit, or None if the run has not finished."""
    return record.get("tables")


def encode_metadata(metadata: FitMetadata) -> FitFileContents:
    """Return the record and arrays that are known before estimation."""
    layout = metadata.layout
    record = {
        "model": _encode_model(metadata.model),
        "settings": _encode_settings(metadata.settings),
        "account": _encode_input_summary(metadata.input_summary),
        "scale": {"scores": metadata.scale.scores, "labels": metadata.scale.labels},
        RUN_ID_KEY: metadata.run_id,
        "reading": metadata.read_options,
        "fingerprint": metadata.fingerprint,
        "facets": list(metadata.ids),
        "sizes": layout.facet_sizes,
        "terms": [_encode_term(term) for term in layout.terms],
        "groupings": list(layout.elements),
    }
    arrays = {} if layout.item_max_categories is None else {"item_tops": layout.item_max_categories}
    for index, ids in enumerate(metadata.ids.values()):
        arrays[f"ids_{index}"] = np.frombuffer(json.dumps(ids.to_list()).encode(), np.uint8)
    for index, elements in enumerate(layout.elements.values()):
        arrays[f"counts_{index}"] = elements.category_counts
        if elements.cell_keys is not None:
            arrays[f"keys_{index}"] = elements.cell_keys
    return FitFileContents(record, arrays)


def decode_metadata(contents: FitFileContents) -> FitMetadata:
    """Invert `encode_metadata`."""
    record = contents.record
    arrays = contents.arrays
    model = _decode_model(record["model"])
    scale = Scale(scores=tuple(record["scale"]["scores"]), labels=tuple(record["scale"]["labels"]))
    ids = {
        facet: pl.Series("id", json.loads(arrays[f"ids_{index}"].tobytes()), pl.String)
        for index, facet in enumerate(record["facets"])
    }
    elements = {
        tuple(facets): ElementSet(category_counts=arrays[f"counts_{index}"], cell_keys=arrays.get(f"keys_{index}"))
        for index, facets in enumerate(record["groupings"])
    }
    layout = Layout(
        link=model.link,
        threshold_count=len(scale) - 1,
        terms=tuple(_decode_term(term) for term in record["terms"]),
        facet_sizes=record["sizes"],
        item_max_categories=arrays.get("item_tops"),
        elements=elements,
    )
    return FitMetadata(
        model=model,
        settings=_decode_settings(record["settings"]),
        input_summary=_decode_input_summary(record["account"]),
        scale=scale,
        ids=ids,
        layout=layout,
        run_id=record[RUN_ID_KEY],
        read_options=record["reading"],
        fingerprint=record["fingerprint"],
    )


def _encode_model(model: Model) -> Record:
    return {
        "location": model.location,
        "slope": model.slope,
        "thresholds": model.thresholds,
        "link": model.link,
        "name": model.name,
        "purpose": model.purpose,
        "paper": model.paper,
        "categories": model.categories,
        "family": model.family,
        "rank": model.rank,
    }


def _decode_model(record: Record) -> Model:
    return Model(
        location=record["location"],
        slope=record["slope"],
        thresholds=record["thresholds"],
        link=record["link"],
        name=record["name"],
        purpose=record["purpose"],
        paper=record["paper"],
        categories=record["categories"],
        family=record["family"],
        rank=record["rank"],
    )


def _encode_settings(settings: Settings) -> Record:
    """Return the settings' record. The counts may be NumPy integers, which JSON cannot encode."""
    return {
        "method": settings.method,
        "convention": settings.convention,
        "seed": int(settings.seed),
        "chains": int(settings.chain_count),
        "warmup": int(settings.warmup_sweep_count),
        "draws": None if settings.draw_count is None else int(settings.draw_count),
        "flat_priors": settings.flat_priors,
        "item_top": settings.item_top,
        "cut": settings.cut,
        "anchors": settings.anchors,
        "standard": settings.reference_measures,
        "umean": settings.umean,
        "uscale": settings.uscale,
        "noncenter": settings.noncenter,
        "unused": settings.unused,
    }


def _decode_settings(record: Record) -> Settings:
    return Settings(
        method=record["method"],
        convention=record["convention"],
        seed=record["seed"],
        chain_count=record["chains"],
        warmup_sweep_count=record["warmup"],
        draw_count=record["draws"],
        flat_priors=record["flat_priors"],
        item_top=record["item_top"],
        cut=record["cut"],
        anchors=record["anchors"],
        reference_measures=record["standard"],
        umean=record["umean"],
        uscale=record["uscale"],
        noncenter=record["noncenter"],
        unused=record["unused"],
    )


def _encode_input_summary(summary: InputSummary) -> Record:
    return {
        "source": summary.source,
        "read": summary.read,
        "used": summary.used,
        "left_out": summary.left_out,
        "copies": summary.copies,
        "columns": summary.columns,
        "ignored": summary.ignored,
        "closed": summary.collapsed_scores,
    }


def _decode_input_summary(record: Record) -> InputSummary:
    return InputSummary(
        source=record["source"],
        read=record["read"],
        used=record["used"],
        left_out=record["left_out"],
        copies=record["copies"],
        columns=record["columns"],
        ignored=record["ignored"],
        collapsed_scores=record["closed"],
    )


def _encode_term(term: Term) -> Record:
    return {
        "role": term.role,
        "by": term.facets,
        "sd": term.sd,
        "learned": term.is_sd_estimated,
        "mean": term.mean,
        "sign": term.sign,
        "first_fixed": term.is_first_rater_fixed,
        "centred": term.is_centered,
        "carries": term.includes_intercept,
        "tilt": term.linear_trend_sd,
        "profile": term.prior_mean_kind,
    }


def _decode_term(record: Record) -> Term:
    return Term(
        role=record["role"],
        facets=tuple(record["by"]),
        sd=record["sd"],
        is_sd_estimated=record["learned"],
        mean=record["mean"],
        sign=record["sign"],
        is_first_rater_fixed=record["first_fixed"],
        is_centered=record["centred"],
        includes_intercept=record["carries"],
        linear_trend_sd=record["tilt"],
        prior_mean_kind=record["profile"],
    )


def _encode_result(result: EstimationResult) -> FitFileContents:
    # Format 1 has an empty object for each of the three groups that are stored as arrays.
    record: Record = {
        "estimates": {},
        "converged": result.converged,
        "verdict": result.convergence_message,
        "sweeps": result.sweep_count,
        "log_likelihood": result.log_likelihood,
        "timings": result.timings,
        "extras": {},
        "marks": {},
        "bridges": result.linking_ratings,
        "bridged": result.is_linking_complete,
    }
    arrays = (
        _add_prefix(result.estimates, _ESTIMATE_PREFIX)
        | _add_prefix(result.family_arrays, _FAMILY_ARRAY_PREFIX)
        | _add_prefix(result.element_annotations, _ANNOTATION_PREFIX)
    )
    return FitFileContents({"outcome": record}, arrays)


def decode_result(contents: FitFileContents) -> EstimationResult:
    """Return the estimation result of a finished fit."""
    record = contents.record["outcome"]
    return EstimationResult(
        estimates=_select_by_prefix(contents.arrays, _ESTIMATE_PREFIX),
        converged=record["converged"],
        convergence_message=record["verdict"],
        sweep_count=record["sweeps"],
        log_likelihood=record["log_likelihood"],
        timings=record["timings"],
        family_arrays=_select_by_prefix(contents.arrays, _FAMILY_ARRAY_PREFIX),
        element_annotations=_select_by_prefix(contents.arrays, _ANNOTATION_PREFIX),
        linking_ratings=record["bridges"],
        is_linking_complete=record["bridged"],
    )


def _add_prefix(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {prefix + name: array for name, array in arrays.items()}


def _select_by_prefix(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _encode_training_data(training_data: TrainingData) -> FitFileContents:
    """Return the store's columns, except the person column, which the offsets determine."""
    store = training_data.store
    record = {"columns": list(store.columns), "sizes": store.sizes, "copies": store.duplicate_count}
    arrays = {
        f"ratings_{index}": column for index, (name, column) in enumerate(store.columns.items()) if name != "person"
    }
    return FitFileContents({"ratings": record}, arrays | {"ratings_offsets": store.offsets})


def decode_training_data(contents: FitFileContents) -> TrainingData | None:
    """Return the ratings that were fitted, or None if the fit was sharded. The store is rebuilt on first use."""
    if "ratings" not in contents.record:
        return None
    record = contents.record["ratings"]
    columns = {
        name: contents.arrays[f"ratings_{index}"] for index, name in enumerate(record["columns"]) if name != "person"
    }
    offsets = contents.arrays["ratings_offsets"]
    return TrainingData(partial(rebuild_store, columns, offsets, record["sizes"], record["copies"]))
