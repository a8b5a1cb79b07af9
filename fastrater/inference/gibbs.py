"""The Metropolis-within-Gibbs sampler for models of the general form.

It derives the block order and the joint moves from the model's terms, and lays out a chain's state. The sweep itself is
in `fastrater_kernels.gibbs`.
"""

import math
from collections.abc import Sequence

import numpy as np

from fastrater.inference.initialization import compute_initial_parameters
from fastrater.inference.settings import Settings
from fastrater.model.data import ModelData
from fastrater.model.design import allocate_tile_workspace
from fastrater.model.invariances import TranslationInvariance, build_translation_sets, find_translation_invariances
from fastrater.model.transforms import compute_identified_parameters
from fastrater_kernels.gibbs.state import GibbsState, GibbsWorkspace, JointMoves
from fastrater_kernels.gibbs.sweeps import ChainArrays, SamplerConfig, run_sweeps

# Each further translation round needs this many ratings per parameter, so that it costs little relative to a pass.
_RATINGS_PER_TRANSLATED_PARAMETER = 4
_MAX_TRANSLATION_ROUND_COUNT = 8  # per sweep
_MAX_SUBSET_MOVE_COUNT = 4  # repetitions per sweep of a joint move that translates one subset at a time
_CACHE_LINE_PADDING = 16  # entries, which prevent false sharing between the workers' buffers


class GibbsSampler:
    """A `ChainSampler`. It holds what all chains share, and a chain's state is a `GibbsState` in one flat array."""

    sweep_cost = 1

    def __init__(self, model_data: ModelData, settings: Settings) -> None:
        self.model_data = model_data
        self.settings = settings
        self.layout = model_data.layout
        blocks = self.layout.blocks

        invariances = find_translation_invariances(model_data)
        self._prior = model_data.parameterization.build_kernel_prior()
        self._translation_sets = build_translation_sets(invariances)
        self._joint_moves, self._subset_indices = _build_joint_moves(model_data, invariances)
        extra_round_count = len(model_data.store) // (_RATINGS_PER_TRANSLATED_PARAMETER * len(self.layout))
        self._translation_round_count = min(1 + extra_round_count, _MAX_TRANSLATION_ROUND_COUNT)

        # Translation moves already update a block that holds only the persons' mean.
        # The family that supplies an auxiliary block's likelihood updates that block.
        intercept_only = (self.layout.get_intercept_term("location"),)
        block_indices = [
            index for index, block in enumerate(blocks) if block.terms != intercept_only and not block.is_auxiliary
        ]
        self._block_order = np.array(block_indices[::-1])

        latent_value_count = self.layout.latent_block.element_count * self.layout.latent_block.width
        field_lengths = {
            "parameters": len(self.layout),
            "log_sd": len(self.layout.terms),
            "information": sum(block.element_count * block.width**2 for block in blocks),
            "step_size": sum(block.element_count for block in blocks),
            "ability_mean": latent_value_count,
            "ability_variance": latent_value_count,
            "move_log_step_size": len(self._joint_moves.translation),
        }
        self._state_boundaries = np.cumsum([field_lengths[name] for name in GibbsState._fields])

    def build_initial_states(self) -> np.ndarray:
        """Return the initial states [chain, entry], with the parameters dispersed around a common initial estimate."""
        prior = self.model_data.parameterization.prior
        flat_states = np.zeros((self.settings.chain_count, self._state_boundaries[-1]))
        initial_sd = prior.expand_term_values(np.array([term.role_properties.initial_sd for term in self.layout.terms]))
        initial_mean = compute_initial_parameters(self.model_data)
        for chain_index, flat_state in enumerate(flat_states):
            rng = np.random.default_rng([self.settings.seed, chain_index])
            state = self._unpack_state(flat_state)
            state.parameters[:] = initial_mean + initial_sd * rng.standard_normal(len(initial_mean))
            state.log_sd[:] = prior.log_sd
            state.step_size[:] = 1
            state.move_log_step_size[:] = math.log(5 / math.sqrt(len(self.model_data.store)))
        return flat_states

    def advance_chain(
        self, chain_index: int, flat_state: np.ndarray, sweeps: range, thin: int, worker_count: int
    ) -> dict[str, np.ndarray]:
        """Run the sweeps on `flat_state` in place, and return the identified parameters' retained draws [draw, ...]."""
        layout = self.layout
        key = np.random.SeedSequence([self.settings.seed, chain_index]).generate_state(1, np.uint64)[0]
        config = SamplerConfig(
            self._block_order, self._translation_round_count, key, self.settings.warmup_sweep_count, thin
        )
        chain = ChainArrays(
            design=self.model_data.design,
            prior=self._prior,
            state=self._unpack_state(flat_state),
            workspace=self._allocate_workspace(worker_count),
            tile_workspace=allocate_tile_workspace(layout.threshold_count, worker_count),
        )
        draws = np.empty((len(sweeps) // thin + 1, len(layout) + len(layout.terms)), np.float32)
        draw_count = self._run_sweeps(chain, config, sweeps, draws)
        values, log_sd = np.split(draws[:draw_count], [len(layout)], axis=1)
        return compute_identified_parameters(layout, values, log_sd)

    def _run_sweeps(self, chain: ChainArrays, config: SamplerConfig, sweeps: range, draws: np.ndarray) -> int:
        """Call the sweep kernel, which a subclass may replace, and return the number of rows written to `draws`."""
        return run_sweeps(chain, self._translation_sets, self._joint_moves, config, sweeps.start, sweeps.stop, draws)

    def _unpack_state(self, flat_state: np.ndarray) -> GibbsState:
        """Return views of `flat_state`."""
        return GibbsState(*np.split(flat_state, self._state_boundaries[:-1]))

    def _allocate_workspace(self, worker_count: int) -> GibbsWorkspace:
        blocks = self.layout.blocks
        parameter_count = len(self.layout)
        chunk_count = len(self.model_data.design.chunk_boundaries) - 1
        max_sum_count = max(
            (1 if block.is_nested_in_persons else chunk_count)
            * block.element_count
            * (1 + block.width + block.width**2)
            for block in blocks
        )
        max_element_count = max(block.element_count for block in blocks)
        max_width = max(block.width for block in blocks)
        return GibbsWorkspace(
            values=np.zeros(parameter_count, np.float32),
            proposal=np.zeros(parameter_count),
            whitened_step=np.zeros(parameter_count),
            log_density=np.zeros(max_element_count),
            negative_log_proposal_density=np.zeros(max_element_count),
            log_likelihood=np.zeros(max_element_count),
            precision=np.zeros(len(self.layout.terms)),
            subset_indices=self._subset_indices,
            sums=np.zeros(max(max_sum_count, chunk_count)),
            cholesky_buffer=np.zeros((worker_count, max_width + 2, max_width + _CACHE_LINE_PADDING)),
        )


def _build_joint_moves(
    model_data: ModelData, invariances: Sequence[TranslationInvariance]
) -> tuple[JointMoves, np.ndarray]:
    """Return moves along the directions in which block updates mix slowly, and each parameter's subset index or -1."""
    terms = model_data.layout.terms
    unit_vectors = dict(zip(terms, np.eye(len(terms)), strict=True))
    zero_vector = np.zeros(len(terms))
    moves: list[tuple[np.ndarray, np.ndarray, float, int]] = []  # the fields of JointMoves

    # Scale every location and threshold. The log slope, if there is one, decreases to compensate.
    slope_term = next((term for term in terms if term.role == "slope" and not term.is_first_rater_fixed), None)
    is_in_logits = [term.role != "slope" and not term.role_properties.is_auxiliary for term in terms]
    moves.append((np.array(is_in_logits, float), -unit_vectors[slope_term] if slope_term else zero_vector, 0.0, 1))

    # Scale a term together with its prior SD. The move is disabled if the SD's conditional draw takes larger steps.
    free_counts = model_data.parameterization.prior.count_free_parameters()
    for term, free_count in zip(terms, free_counts, strict=True):
        if term.is_sd_estimated:
            moves.append((unit_vectors[term], zero_vector, 1.5 / math.sqrt(2 * free_count + 1), 1))

    # Translate two terms in opposite directions, except for their fixed elements.
    # There is one array of subset indices, so only one invariance can be translated subset by subset.
    subset_indices = np.full(len(model_data.layout), -1, np.int32)
    has_subset_move = False
    for invariance in invariances:
        is_in_fixed_set = invariance.fixed_sets >= 0
        fixed_sets, set_indices = np.unique(invariance.fixed_sets[is_in_fixed_set], return_inverse=True)
        subset_count = min(len(fixed_sets), 1) if has_subset_move else len(fixed_sets)
        if subset_count > 1:
            subset_indices[invariance.parameter_indices[is_in_fixed_set]] = set_indices
            has_subset_move = True
        first_term, second_term = invariance.terms
        translation = first_term.sign * unit_vectors[first_term] - second_term.sign * unit_vectors[second_term]
        moves += [(zero_vector, translation, 0.0, subset_count)] * min(subset_count, _MAX_SUBSET_MOVE_COUNT)
    return JointMoves(*map(np.array, zip(*moves, strict=True))), subset_indices
