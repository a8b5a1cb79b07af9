"""The posterior of each performance's ideal category: its stored arrays and its table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from fastrater.families.hrm.performances import Performances, build_performance_block
from fastrater.families.hrm.rater_stage import RaterStageLikelihood
from fastrater.inference.metadata import FitMetadata
from fastrater.model.transforms import reconstruct_values
from fastrater.statistics.columns import DECIMAL_COUNT

if TYPE_CHECKING:
    import h5py

_AVERAGED_DRAWS_PER_CHAIN = 100  # few are needed, because each draw contributes exact conditional probabilities
_VALUES_PER_READ = 1 << 22


def build_ideal_arrays(performances: Performances, exceedance: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays that a fit stores, given exceedance[k, performance] = P(ideal category > k).

    They are the performances' "keys", their rating counts "n", and the probabilities "ideal" [category, performance].
    """
    probabilities = np.ones((len(exceedance) + 1, len(performances)), np.float32)
    probabilities[1:] = exceedance
    probabilities[:-1] -= exceedance
    np.maximum(probabilities, 0, out=probabilities)
    return {"keys": performances.keys, "n": performances.rating_counts, "ideal": probabilities}


def compute_mean_exceedance(
    performances: Performances, posterior: Mapping[str, np.ndarray | h5py.Dataset]
) -> np.ndarray:
    """Return the Rao-Blackwellized estimate of P(ideal category > k) as [k, performance], from thinned draws.

    Args:
        posterior: each term's draws [chain, draw, ...], by name. They are read in batches.
    """
    layout = performances.layout
    rater_stage = RaterStageLikelihood(performances)
    chain_count, draw_count = posterior["person"].shape[:2]
    thin = max(draw_count // _AVERAGED_DRAWS_PER_CHAIN, 1)
    batch_length = thin * max(_VALUES_PER_READ // (chain_count * len(layout)), 1)
    exceedance_sum = np.zeros(rater_stage.exceedance_probabilities.shape)
    averaged_count = 0
    for start in range(0, draw_count, batch_length):
        batch = slice(start, start + batch_length, thin)
        term_draws = {term.name: np.atleast_3d(posterior[term.name][:, batch]) for term in layout.terms}
        for values in reconstruct_values(layout, term_draws).reshape(-1, len(layout)):
            rater_stage.evaluate_ratings(values)
            rater_stage.update_ideal_posterior(values)
            exceedance_sum += rater_stage.exceedance_probabilities
            averaged_count += 1
    return (exceedance_sum / averaged_count).astype(np.float32)


def build_ideal_table(metadata: FitMetadata, family_arrays: Mapping[str, np.ndarray]) -> pl.DataFrame:
    """Return one row per performance: its ideal score's posterior mean, SD and mode, and each score's probability."""
    block = build_performance_block(metadata.layout, family_arrays["keys"])
    probabilities = family_arrays["ideal"].astype(np.float64)
    scores = np.array(metadata.scale.scores)
    labels = metadata.scale.labels
    mean = scores @ probabilities
    columns = {
        "id": metadata.build_element_labels(block),
        "n": family_arrays["n"],
        "measure": mean,
        "se": np.sqrt(np.maximum(scores**2 @ probabilities - mean**2, 0)),
        "ideal": pl.Series(labels).gather(probabilities.argmax(axis=0)),
        **{f"p_{label}": column for label, column in zip(labels, probabilities, strict=True)},
        **{f"{facet}_id": ids for facet, ids in metadata.build_id_columns(block).items()},
    }
    return pl.DataFrame(columns).with_columns(pl.selectors.float().round(DECIMAL_COUNT))
