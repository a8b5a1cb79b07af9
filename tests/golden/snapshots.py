"""A fit's outputs as JSON values, computed with the documented public API only.

`write_fixtures.py` stores the released commit's snapshots, and the tests compare the current code's with them.
"""

import hashlib
import json
from pathlib import Path

import h5py
import numpy as np

FIXTURE_DIRECTORY = Path(__file__).parent / "format-1"
UNSEEN_ID = "999"


def read_record(path):
    with h5py.File(path, "r") as file:
        return json.loads(file.attrs["record"])


def list_posterior_variables(path):
    """Return the names under `posterior/` that are not dimension scales."""
    with h5py.File(path, "r") as file:
        return [name for name, dataset in file.get("posterior", {}).items() if not dataset.is_scale]


def serialize_table(table):
    """Return {column name: {"dtype", "values"}}, in column order."""
    return {column.name: {"dtype": str(column.dtype), "values": column.to_list()} for column in table}


def compute_tables(fit):
    return {name: serialize_table(fit.table(name)) for name in fit.tables}


def compute_statistics(fit, facet_names):
    """Return the tables that are recomputed from the stored ratings."""
    return {
        "facets": serialize_table(fit.statistics.facets()),
        "categories": serialize_table(fit.statistics.categories()),
        "bias": serialize_table(fit.statistics.bias("rater" if "rater" in facet_names else "person", "item")),
    }


def compute_predictions(fit, new_ratings, has_ratings):
    """Return the outputs of `predict`, `predictions`, `score` and `top`, for seen and unseen ids."""
    person_ids = [fit.table("person")["id"][1], UNSEEN_ID]
    outputs = {
        "predict": serialize_table(fit.predictions(new_ratings).select(expected=fit.predict(new_ratings))),
        "predictions": serialize_table(fit.predictions(new_ratings)),
        "score": serialize_table(fit.score(new_ratings)),
        "top_including_rated": serialize_table(fit.top(person_ids, n=3, include_rated=True)),
    }
    if has_ratings:
        outputs["top"] = serialize_table(fit.top(person_ids, n=3))
    return outputs


def compute_draw_digests(fit, variable_names):
    """Return each variable's shape, and the first 16 hex digits of the SHA-256 of its float32 draws."""
    digests = {}
    for name in variable_names:
        draws = np.ascontiguousarray(fit.draws(name), "<f4")
        digests[name] = {"shape": list(draws.shape), "sha256": hashlib.sha256(draws.tobytes()).hexdigest()[:16]}
    return digests


def get_run_attributes(fit):
    return {"converged": fit.converged, "sweeps": fit.sweeps, "log_likelihood": fit.log_likelihood}
