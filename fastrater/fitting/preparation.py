"""Construction of a fit's metadata, which is saved, and of its model data, which the estimator takes."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from fastrater.cluster.model_data import build_sharded_model_data
from fastrater.errors import InputError
from fastrater.families.registry import get_family
from fastrater.fitting.anchors import AnchorSet, add_anchors_to_settings, build_anchor_values
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.settings import Settings
from fastrater.model.catalog import CATALOG
from fastrater.model.data import ModelData
from fastrater.model.max_categories import resolve_max_categories
from fastrater.model.shards import ShardedStore
from fastrater.model.specification import Model
from fastrater.ratings import Ratings, Store
from fastrater.ratings.ratings import FitInput
from fastrater.ratings.reader import Source


def build_model_data(
    ratings: FitInput, model: Model, settings: Settings, read_options: dict[str, Any] | None = None
) -> tuple[FitMetadata, ModelData]:
    """Bind a model to ratings. Raise InputError if it cannot be fitted, before any file is written.

    Args:
        read_options: the result of `record_read_options`, to store in the metadata.
    """
    store = ratings.store
    assert ratings.scale is not None  # otherwise `ratings.store` raises InputError
    has_draws = settings.traits.has_draws
    family = get_family(model)
    terms = family.get_estimator(model, settings.method).build_terms(model, settings, len(ratings.scale) - 1)
    has_custom_units = (settings.umean, settings.uscale) != (0, 1)
    if not family.supports_anchors and (settings.anchors or store.is_weighted or has_custom_units):
        raise InputError(f"{model.name} takes no anchors, weights or units. Use a model such as mfrm.")

    max_categories = resolve_max_categories(ratings, settings.item_top)
    if isinstance(store, ShardedStore):
        model_data: ModelData = build_sharded_model_data(model.link, terms, store, max_categories)
    else:
        assert isinstance(store, Store)
        model_data = ModelData.build(model.link, terms, store, max_categories)
    if model.name not in CATALOG:
        model_data.check_identified()
    model_data.check_memory(settings.chain_count if has_draws else 0)

    metadata = FitMetadata(
        model=model,
        settings=settings,
        input_summary=ratings.account,
        scale=ratings.scale,
        ids={name: facet.ids for name, facet in ratings.facets.items()},
        layout=model_data.layout,
        run_id=uuid.uuid4().hex,
        read_options=read_options or {},
        fingerprint=compute_fingerprint(ratings) if has_draws and isinstance(ratings, Ratings) else "",
    )
    if family.validate is not None:
        family.validate(metadata)
    return metadata, replace(model_data, anchors=build_anchor_values(metadata))


def build_anchored_model_data(
    ratings: FitInput, model: Model, settings: Settings, read_options: dict[str, Any], anchor_set: AnchorSet
) -> tuple[FitMetadata, ModelData]:
    """Call `build_model_data` with the anchors and units of `anchor_set`, on the ratings that the estimator prepares.

    With anchors it is called twice: matching them needs a layout, and the matched anchors change the terms.
    """
    settings = replace(settings, umean=anchor_set.units.mean, uscale=anchor_set.units.scale)
    estimator = get_family(model).get_estimator(model, settings.method)
    if isinstance(ratings, Ratings):  # methods that can shard never change the ratings
        ratings = estimator.prepare_ratings(ratings, settings, anchor_set.get_anchored_scores())
    if anchor_set.values:
        unanchored_metadata = build_model_data(ratings, model, settings)[0]
        settings = add_anchors_to_settings(anchor_set, unanchored_metadata)
    return build_model_data(ratings, model, settings, read_options)


def compute_fingerprint(ratings: Ratings) -> str:
    """Return the SHA-256 digest of the rows, ids and scale, with which `resume` detects changed ratings."""
    joined_ids = ["\n".join(facet.ids) for facet in ratings.facets.values()]
    text = repr((ratings.store.compute_fingerprint(), joined_ids, ratings.scale))
    return hashlib.sha256(text.encode()).hexdigest()


def record_read_options(source: Ratings | Source, read_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `read_options` as JSON values, for reading the same file or a similar table later.

    "source" and "probe" are recorded only if they are paths, and are made absolute.
    """
    paths = {"source": source, "probe": read_options.get("probe")}
    record = {name: value for name, value in read_options.items() if name not in paths}
    for name, path in paths.items():
        if isinstance(path, str | PathLike) and path != "-":
            record[name] = Path(path).expanduser().absolute()
    return json.loads(json.dumps(record, default=_convert_to_json))


def _convert_to_json(value: object) -> int | list[object] | str:
    if isinstance(value, Integral):
        return int(value)
    return list(value) if isinstance(value, Iterable) else str(value)
