"""PyPI's `mirt`: marginal maximum likelihood. Like fastrater, it computes abilities and standard errors."""

from pathlib import Path

import mirt
import numpy as np
from mirt.models import Facet, PolytomousMFRM

from bench.adapters.protocol import AdapterResult, handle_invocation, load_columns, reshape_by_person, time_call


def estimate_measures(data_path: Path, model: str) -> AdapterResult:
    """Return the `seconds`, the measures `person` and, for `mfrm`, the measures `rater`."""
    columns = load_columns(data_path)
    scores = reshape_by_person(columns, "score")

    def fit_facet_model() -> dict[str, np.ndarray]:
        item = reshape_by_person(columns, "item")
        rater = reshape_by_person(columns, "rater")
        specification = PolytomousMFRM(item.max() + 1, scores.max() + 1, [Facet("rater", rater.max() + 1)])
        fit = mirt.fit_mfrm(specification, scores, {"rater": rater}, item_indices=item)
        return {"person": fit.theta, "rater": fit.facet_parameters["rater"]}

    def fit_item_model() -> dict[str, np.ndarray]:
        fit = mirt.fit_mirt(scores, model.upper(), accelerate="squarem")
        return {"person": mirt.fscores(fit, scores).theta.ravel()}

    measures, seconds = time_call(fit_facet_model if model == "mfrm" else fit_item_model)
    return measures | {"seconds": seconds}


if __name__ == "__main__":
    handle_invocation(estimate_measures)
