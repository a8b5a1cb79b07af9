"""The registry of benchmark jobs. A job's name is its command-line argument and its marker in docs/benchmarks.md."""

from collections.abc import Callable
from typing import NamedTuple

from bench.jobs import analysis, commands, large_data, point_estimation, prediction, sampling
from bench.tables import ResultTable


class Job(NamedTuple):
    """A benchmark that adds its rows to a table."""

    measure: Callable[[ResultTable, bool], None]  # takes the table and `quick`, which selects small data sets
    peers: tuple[str, ...] = ()  # installed before the job runs
    runs_by_default: bool = True


JOBS = {
    "mcmc": Job(sampling.measure_mcmc, ("numpyro",)),
    "em": Job(point_estimation.measure_em, ("mirt",)),
    "startup": Job(commands.measure_startup, ("numpyro", "nutpie")),
    "first_run": Job(commands.measure_first_run),
    "large_em": Job(large_data.measure_large_em),
    "rater_models": Job(sampling.measure_rater_models, ("numpyro",)),
    "item_models": Job(point_estimation.measure_item_models, ("mirt",)),
    "catalogue": Job(large_data.measure_catalogue),
    "low_rank": Job(prediction.measure_low_rank, ("libmf",)),
    "movielens": Job(prediction.measure_movielens, ("myfm",)),
    "predictors": Job(prediction.measure_predictors),
    "compare": Job(commands.measure_compare, ("numpyro",)),
    "jmle": Job(point_estimation.measure_jmle, ("tam",)),
    "large_mcmc": Job(large_data.measure_large_mcmc),
    "low_rank_mcmc": Job(prediction.measure_low_rank_mcmc, ("libmf",)),
    "report": Job(analysis.measure_report),
    "leaderboard": Job(analysis.measure_leaderboard),
    "product": Job(analysis.measure_product),
    "smurff": Job(prediction.measure_smurff, ("smurff",), runs_by_default=False),
    "threads": Job(large_data.measure_threads, runs_by_default=False),
}
