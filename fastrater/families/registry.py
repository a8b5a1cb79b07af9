"""The lookup from the family name that fit.h5 stores to the family's declaration."""

from functools import partial

from fastrater.families.base import Family
from fastrater.families.standard import STANDARD_FAMILY
from fastrater.inference.metadata import FitMetadata, TrainingData
from fastrater.inference.result import EstimationResult
from fastrater.model.specification import Model
from fastrater.results.tables import list_table_names
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.curves import Adjustment


def get_family(model: Model) -> Family:
    """Return the model's family. Each is imported on first use, so a fit loads only the kernels that it needs."""
    match model.family:
        case "":
            return STANDARD_FAMILY
        case "hierarchy":
            from fastrater.families.hrm.family import HRM_FAMILY

            return HRM_FAMILY
        case "lowrank":
            from fastrater.families.lowrank.family import RASCH_SVD_FAMILY

            return RASCH_SVD_FAMILY
        case "svd":
            from fastrater.families.lowrank.svd import SVD_FAMILY

            return SVD_FAMILY
        case "neighbours":
            from fastrater.families.neighbors import ITEM_NEIGHBOR_FAMILY

            return ITEM_NEIGHBOR_FAMILY
        case "person_neighbours":
            from fastrater.families.neighbors import PERSON_NEIGHBOR_FAMILY

            return PERSON_NEIGHBOR_FAMILY
        case "boltzmann":
            from fastrater.families.boltzmann.family import BOLTZMANN_FAMILY

            return BOLTZMANN_FAMILY
    raise LookupError(f"The family {model.family!r} is not registered.")


def list_fit_tables(metadata: FitMetadata) -> list[str]:
    """Return the names of all the tables of a fit, including its family's."""
    return list_table_names(metadata, get_family(metadata.model).additional_tables)


def build_residual_analysis(
    metadata: FitMetadata, result: EstimationResult, training_data: TrainingData | None
) -> ResidualAnalysis:
    """Return the analysis of the residuals at the point estimates, with the adjustment of the model's family."""
    return ResidualAnalysis(metadata, result, training_data, partial(_build_adjustment, metadata, training_data))


def _build_adjustment(
    metadata: FitMetadata, training_data: TrainingData | None, result: EstimationResult
) -> Adjustment:
    family = get_family(metadata.model)
    return family.build_predictive_model(metadata, result, None, training_data).build_adjustment()
