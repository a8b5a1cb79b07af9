"""The MCMC driver: run the chains in batches, checkpoint each batch, and extend the run until it has converged.

There are two stopping rules. One tests every reported parameter. The other tests a sample of predictions, for models
whose parameters are identified only up to a rotation or permutation, so that their R-hat is meaningless.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numba
import numpy as np

from fastrater.inference.convergence import MAX_RHAT, MIN_ESS, check_parameter_convergence, summarize_draws
from fastrater.inference.result import ESTIMATE_COLUMNS, ITERATION_LIMIT_MESSAGE, EstimationResult
from fastrater.inference.settings import Settings
from fastrater.model.data import ModelData
from fastrater.model.layout import Layout
from fastrater.parallel import distribute_tasks, is_cluster_active, map_threads
from fastrater.progress import show_progress
from fastrater.storage.chains import ChainFile

# Runs that test the parameters.
INITIAL_DRAW_COUNT = 500  # per chain
MAX_DRAW_COUNT = 2_000  # stored per chain; longer runs are thinned
MAX_THINNING_INTERVAL = 32

# Runs that test the predictions.
PREDICTION_VARIABLE = "prediction"  # the variable that holds the monitored rows' locations
MONITORED_ROW_COUNT = 256
_MIN_PREDICTION_ESS = 50  # for the median over the predictions
_MAX_PREDICTION_RHAT = 1.1  # for the 90th percentile over the predictions
_INITIAL_WORK = 500_000_000  # ratings x sweeps per chain
_INITIAL_SWEEP_COUNT_BOUNDS = (50, 200)
_MAX_SWEEP_COUNT = 800  # per chain, after warm-up
_STORED_DRAW_COUNT_BOUNDS = (25, 100)  # per chain, by default
_MAX_STORED_BYTES = 1 << 30  # for the draws of all chains, within those bounds

# Scheduling.
_MIN_RATINGS_FOR_PARALLEL_PASS = 500_000  # with fewer, the threads run separate chains
_WORK_PER_BATCH = 80_000_000  # ratings x thresholds x sweeps: about half a second, so that Ctrl-C responds promptly
_VALUES_PER_BATCH = 8_000_000  # retained draws x state entries, per chain


class ChainSampler(Protocol):
    """A Markov transition kernel. A chain's whole state is one flat array, which is also its checkpoint."""

    model_data: ModelData
    settings: Settings
    layout: Layout
    sweep_cost: int  # relative to a sweep of a model of the general form

    def build_initial_states(self) -> np.ndarray:
        """Return the initial states [chain, entry]."""

    def advance_chain(
        self, chain_index: int, flat_state: np.ndarray, sweeps: range, thin: int, worker_count: int
    ) -> Mapping[str, np.ndarray]:
        """Run the sweeps on one chain's state in place, and return each variable's retained draws [draw, ...]."""


class MonitoredSampler(ABC):
    """The base of a `ChainSampler` whose convergence is tested on the predictions for `monitored_codes`.

    A sweep's random numbers depend only on the seed, the chain index and the sweep.
    """

    sweep_cost = 1

    def __init__(self, model_data: ModelData, settings: Settings, facets: Sequence[str]) -> None:
        self.model_data = model_data
        self.settings = settings
        self.layout = model_data.layout
        rng = np.random.default_rng(settings.seed)
        store = model_data.store
        # Each facet's codes are sampled from independent rows, so their combinations resemble held-out ratings.
        self.monitored_codes = [
            store.columns[name][rng.integers(len(store), size=MONITORED_ROW_COUNT)] for name in facets
        ]

    def build_initial_states(self) -> np.ndarray:
        """Return the initial states [chain, entry]."""
        rngs = (np.random.default_rng([self.settings.seed, index]) for index in range(self.settings.chain_count))
        return np.stack([self.sample_initial_state(rng) for rng in rngs])

    def advance_chain(
        self, chain_index: int, flat_state: np.ndarray, sweeps: range, thin: int, worker_count: int
    ) -> Mapping[str, np.ndarray]:
        """Run the sweeps on one chain's state in place, and return each variable's retained draws [draw, ...].

        If no sweep is retained, every variable maps to an empty array.
        """
        warmup_sweep_count = self.settings.warmup_sweep_count
        draws = []
        for sweep in sweeps:
            rng = np.random.default_rng([self.settings.seed, chain_index, sweep + 1])
            is_warmup = sweep < warmup_sweep_count
            self.run_sweep(flat_state, is_warmup, rng)
            if not is_warmup and (sweep + 1 - warmup_sweep_count) % thin == 0:
                draws.append(self.extract_draw(flat_state, rng))
        variable_names = draws[0] if draws else ()
        stacked_draws = {name: np.array([draw[name] for draw in draws], np.float32) for name in variable_names}
        return defaultdict(lambda: np.zeros(0), stacked_draws)

    def choose_initial_length(self, states: np.ndarray) -> tuple[int, int]:
        """Return the initial draws per chain and thinning interval, given the initial `states` [chain, entry]."""
        if self.settings.draw_count is not None:
            return self.settings.draw_count, 1
        sweep_count = int(np.clip(_INITIAL_WORK // len(self.model_data.store), *_INITIAL_SWEEP_COUNT_BOUNDS))
        target_draw_count = np.clip(_MAX_STORED_BYTES // states.nbytes, *_STORED_DRAW_COUNT_BOUNDS)
        thin = max(round(sweep_count / target_draw_count), 1)
        return sweep_count // thin, thin

    @abstractmethod
    def sample_initial_state(self, rng: np.random.Generator) -> np.ndarray:
        """Draw one chain's initial flat state."""

    @abstractmethod
    def run_sweep(self, flat_state: np.ndarray, adapt: bool, rng: np.random.Generator) -> None:
        """Run one sweep on `flat_state` in place. `adapt` is true during warm-up."""

    @abstractmethod
    def extract_draw(self, flat_state: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return one draw of each variable in the file's posterior, including PREDICTION_VARIABLE."""


class ConvergenceCheck(NamedTuple):
    """The result of testing the draws in a file."""

    converged: bool
    diagnostics_message: str  # the ESS and R-hat that were tested
    requirement_message: str  # the limits that they must meet


class StoppingRule(Protocol):
    """The convergence test of a run, and the schedule by which a run of default length is extended."""

    def check_convergence(self, file: ChainFile) -> ConvergenceCheck:
        """Test the draws in a file whose datasets are full."""

    def choose_next_length(self, file: ChainFile) -> tuple[int, int] | None:
        """Return the draws per chain and the thinning interval of the extended run, or None at the maximum length."""

    def compute_estimates(self, file: ChainFile) -> dict[str, np.ndarray]:
        """Return the posterior summaries [element, ..., column] of the run that was checked last."""


def sample_until_converged(
    sampler: ChainSampler, rule: StoppingRule, file: ChainFile, thread_count: int
) -> EstimationResult:
    """Continue from the file's checkpoint, and extend the run until `rule` is met or the maximum length is reached.

    A run whose `settings.draw_count` is set is never extended.
    """
    result = EstimationResult()
    settings = sampler.settings
    has_fixed_length = settings.draw_count is not None
    while True:
        _run_chains(sampler, file, thread_count, result)
        with result.time_stage("diagnostics"):
            check = rule.check_convergence(file)
        if check.converged or has_fixed_length or (next_length := rule.choose_next_length(file)) is None:
            break
        with result.time_stage("writing"):
            file.resize_draws(*next_length)
    with result.time_stage("diagnostics"):
        result.estimates = rule.compute_estimates(file)

    result.converged = check.converged
    result.sweep_count = settings.chain_count * file.sweep_count
    # The message is stored in fit.h5, so it names no option: their spelling depends on the caller.
    sentences = [
        f"{settings.chain_count} chains, {file.draw_count * file.thin:,} iterations per chain "
        f"after {settings.warmup_sweep_count:,} warm-up iterations; {check.diagnostics_message}."
    ]
    if not check.converged:
        sentences.append(check.requirement_message)
        if not has_fixed_length:
            sentences.append(ITERATION_LIMIT_MESSAGE)
        sentences.append("Increase the number of draws.")
    result.convergence_message = " ".join(sentences)
    return result


def sample_until_parameters_converge(sampler: ChainSampler, file: ChainFile, thread_count: int) -> EstimationResult:
    """Continue from the file's checkpoint until every reported quantity has converged."""
    return sample_until_converged(sampler, _ParameterStoppingRule(), file, thread_count)


def sample_until_predictions_converge(
    sampler: MonitoredSampler, file: ChainFile, thread_count: int, variable_names: Sequence[str]
) -> EstimationResult:
    """Continue from the file's checkpoint until the predictions have converged, and summarize the named variables."""
    return sample_until_converged(sampler, _PredictionStoppingRule(variable_names), file, thread_count)


class _ParameterStoppingRule:
    """Requires every reported quantity to converge. Each extension doubles the run, by more draws or by thinning."""

    def __init__(self) -> None:
        self._estimates: dict[str, np.ndarray] = {}

    def check_convergence(self, file: ChainFile) -> ConvergenceCheck:
        self._estimates = {name: summarize_draws(draws) for name, draws in file.posterior.items()}
        requirement = f"Convergence requires an ESS of at least {MIN_ESS} and an R-hat of at most {MAX_RHAT}."
        return ConvergenceCheck(*check_parameter_convergence(self._estimates), requirement)

    def choose_next_length(self, file: ChainFile) -> tuple[int, int] | None:
        if file.thin >= MAX_THINNING_INTERVAL:
            return None
        if file.draw_count < MAX_DRAW_COUNT:
            return 2 * file.draw_count, file.thin
        return file.draw_count, 2 * file.thin

    def compute_estimates(self, file: ChainFile) -> dict[str, np.ndarray]:
        return self._estimates


class _PredictionStoppingRule:
    """Requires the monitored predictions to converge. Each extension doubles the run by thinning."""

    def __init__(self, variable_names: Sequence[str]) -> None:
        self._variable_names = variable_names

    def check_convergence(self, file: ChainFile) -> ConvergenceCheck:
        summaries = summarize_draws(file.posterior[PREDICTION_VARIABLE])
        ess = np.median(summaries[:, ESTIMATE_COLUMNS.index("ess")])
        rhat = np.quantile(summaries[:, ESTIMATE_COLUMNS.index("rhat")], 0.9)
        return ConvergenceCheck(
            bool(ess >= _MIN_PREDICTION_ESS and rhat <= _MAX_PREDICTION_RHAT),
            f"predictions have a median ESS of {ess:,.0f} and a 90th-percentile R-hat of {rhat:.3f}",
            f"Convergence requires a median ESS of at least {_MIN_PREDICTION_ESS} "
            f"and a 90th-percentile R-hat of at most {_MAX_PREDICTION_RHAT}.",
        )

    def choose_next_length(self, file: ChainFile) -> tuple[int, int] | None:
        return None if 2 * file.draw_count * file.thin > _MAX_SWEEP_COUNT else (file.draw_count, 2 * file.thin)

    def compute_estimates(self, file: ChainFile) -> dict[str, np.ndarray]:
        return {name: summarize_draws(file.posterior[name]) for name in self._variable_names}


def _run_chains(sampler: ChainSampler, file: ChainFile, thread_count: int, result: EstimationResult) -> None:
    """Run the chains in batches until the file's draw datasets are full, committing a checkpoint after each batch."""
    warmup_sweep_count = sampler.settings.warmup_sweep_count
    total_sweep_count = warmup_sweep_count + file.draw_count * file.thin
    states = file.read_states()

    use_parallel_passes = _should_parallelize_passes(sampler, thread_count)
    run_task = partial(_run_chain_task, sampler, file.thin, use_parallel_passes)
    map_tasks = distribute_tasks(run_task) if use_parallel_passes else distribute_tasks(run_task, map_threads)
    work_per_sweep = len(sampler.model_data.store) * (sampler.layout.threshold_count + 4) * sampler.sweep_cost
    sweeps_per_batch = max(min(_WORK_PER_BATCH // work_per_sweep, file.thin * _VALUES_PER_BATCH // states.shape[1]), 1)

    with show_progress("Sampling", total_sweep_count) as report_progress:
        while file.sweep_count < total_sweep_count:
            sweeps = range(file.sweep_count, min(file.sweep_count + sweeps_per_batch, total_sweep_count))
            with result.time_stage("sampling"):
                tasks = ((chain_index, state, sweeps) for chain_index, state in enumerate(states))
                draws = []
                for chain_index, (chain_draws, final_state) in enumerate(map_tasks(tasks)):
                    states[chain_index] = final_state
                    draws.append(chain_draws)
            with result.time_stage("writing"):
                first_draw_index = max(sweeps.start - warmup_sweep_count, 0) // file.thin
                file.commit(first_draw_index, draws, states, sweeps.stop)
            report_progress(sweeps.stop)


def _should_parallelize_passes(sampler: ChainSampler, thread_count: int) -> bool:
    """Return whether to divide each pass over the ratings among the threads, instead of running a chain per thread."""
    rating_count = len(sampler.model_data.store)
    if is_cluster_active():  # a worker runs one chain at a time
        return rating_count >= _MIN_RATINGS_FOR_PARALLEL_PASS
    chain_utilization = min(thread_count, sampler.settings.chain_count) / thread_count
    return thread_count > 1 and rating_count >= _MIN_RATINGS_FOR_PARALLEL_PASS * chain_utilization


def _run_chain_task(
    sampler: ChainSampler, thin: int, use_parallel_passes: bool, task: tuple[int, np.ndarray, range]
) -> tuple[Mapping[str, np.ndarray], np.ndarray]:
    """Run one batch of one chain. Return its draws and its final state, which is a copy on a remote worker."""
    chain_index, flat_state, sweeps = task
    worker_count = numba.get_num_threads() if use_parallel_passes else 1
    return sampler.advance_chain(chain_index, flat_state, sweeps, thin, worker_count), flat_state
