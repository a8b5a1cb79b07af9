"""The hierarchical rater model's sampler: the standard Gibbs sweep, plus collapsed HMC and the raters' updates."""

import math

import numpy as np

from fastrater.families.hrm.collapsed import CollapsedPosterior
from fastrater.families.hrm.initialization import compute_initial_hrm_parameters
from fastrater.families.hrm.mode import find_collapsed_mode
from fastrater.families.hrm.performances import Performances, get_logit_term_mask, get_rater_block
from fastrater.inference.gibbs import GibbsSampler
from fastrater.inference.settings import Settings
from fastrater.model.data import ModelData
from fastrater.parallel import use_single_threaded_blas
from fastrater_kernels.gibbs.state import JointMoves
from fastrater_kernels.gibbs.sweeps import ChainArrays, SamplerConfig
from fastrater_kernels.hrm.hmc import HmcWorkspace
from fastrater_kernels.hrm.sweeps import HrmSweepInputs, run_hrm_sweeps

_INITIAL_DISPERSION = 1.5  # in posterior SDs: R-hat needs overdispersed initial states
_MAX_INITIAL_DISPLACEMENT = 0.5  # from the mode, in any coordinate
_INITIAL_STEP_SIZE = 0.3


class HrmSampler(GibbsSampler):
    """A sampler whose chains start near the collapsed posterior's mode, where the HMC mass matrix is computed.

    The base class receives one row per performance. A chain's state ends with one extra number, the HMC log step size.
    """

    def __init__(self, model_data: ModelData, settings: Settings) -> None:
        self.performances = Performances.from_model_data(model_data)
        super().__init__(self.performances.model_data, settings)
        self.sweep_cost = self.layout.threshold_count
        self._state_boundaries[-1] += 1

        # The standard sweep does not evaluate the rater stage, so it cannot run the moves that change the raters.
        is_rater_term = ~get_logit_term_mask(self.layout)
        is_rater_move = self._joint_moves.log_scale[:, is_rater_term].any(axis=1)
        self._standard_moves = JointMoves(*(field[~is_rater_move] for field in self._joint_moves))
        self._joint_moves = JointMoves(
            *(np.r_[field[~is_rater_move], field[is_rater_move]] for field in self._joint_moves)
        )

        posterior = CollapsedPosterior(self.performances)
        with use_single_threaded_blas():
            self._mode = find_collapsed_mode(posterior, compute_initial_hrm_parameters(posterior.rater_stage))
            self._metric = posterior.compute_metric(self._mode)

    def build_initial_states(self) -> np.ndarray:
        """Return the initial states [chain, state], drawn from an overdispersed normal approximation at the mode."""
        flat_states = super().build_initial_states()
        posterior = CollapsedPosterior(self.performances)
        is_free = posterior.is_free
        direction_index = self._metric.direction_index
        prior_precision = np.bincount(direction_index[is_free], posterior.compute_estimated_prior_precision()[is_free])
        with use_single_threaded_blas():
            cholesky_factor = np.linalg.cholesky(self._metric.dense_information + np.diag(prior_precision))
            inverse_factor = np.linalg.inv(cholesky_factor)
        has_standardized_sd = get_logit_term_mask(self.layout) & [term.is_sd_estimated for term in self.layout.terms]

        for chain_index, flat_state in enumerate(flat_states):
            rng = np.random.default_rng([self.settings.seed, chain_index])
            noise = rng.standard_normal((len(inverse_factor), 1))
            displacement = _INITIAL_DISPERSION * (noise * inverse_factor).sum(axis=0)
            clipping_ratio = max(np.abs(displacement).max() / _MAX_INITIAL_DISPLACEMENT, 1)
            position = self._mode + is_free * displacement[direction_index] / clipping_ratio

            state = self._unpack_state(flat_state)
            state.parameters[: posterior.parameter_count] = posterior.unstandardize(position)
            state.parameters[posterior.parameter_count :] = posterior.compute_ability_means(position)
            state.log_sd[has_standardized_sd] += position[-1]
            state.move_log_step_size[-1] = math.log(_INITIAL_STEP_SIZE)
        return flat_states

    def _run_sweeps(self, chain: ChainArrays, config: SamplerConfig, sweeps: range, draws: np.ndarray) -> int:
        posterior = CollapsedPosterior(self.performances)
        coordinate_count = len(self._mode)
        direction_count = len(self._metric.dense_information)
        inputs = HrmSweepInputs(
            stage=posterior.rater_stage.arrays,
            rater_block_index=self.layout.blocks.index(get_rater_block(self.layout)),
            all_moves=self._joint_moves,
            density=posterior.density,
            metric=self._metric,
            hmc_workspace=HmcWorkspace(
                position=np.zeros(coordinate_count),
                gradient=np.zeros(coordinate_count),
                diagonal_scale=np.zeros(coordinate_count),
                momentum=np.zeros(direction_count + coordinate_count),
                cholesky_factor=np.zeros((direction_count, direction_count)),
                direction_buffer=np.zeros(direction_count),
            ),
        )
        chain = chain._replace(design=posterior.rater_stage.design)
        return run_hrm_sweeps(
            chain, self._translation_sets, self._standard_moves, inputs, config, sweeps.start, sweeps.stop, draws
        )
