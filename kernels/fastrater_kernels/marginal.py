"""The marginal likelihood and its gradient, with each ability integrated out by adaptive Gauss-Hermite quadrature.

Each batch of persons takes three stages: find the posterior modes, compute the weights of nodes that are centred and
scaled there (Liu and Pierce 1994), and average the conditional gradient over the nodes.

A person with many ratings has a nearly normal posterior and uses TWO_NODE_RULE, which skips the second stage's pass.
The likelihood is then Laplace's approximation. The nodes are at the mode +- 1 SD, with weights (1 +- skew) / 2, where
skew is the value that made the person's mean gradient with respect to the ability 0 in the previous pass.

If `location_variance` is given, a rating's log-likelihood is averaged over two sigma points: its location +- 1 SD.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import int64, prange

from fastrater_kernels.design import (
    KernelDesign,
    TileWorkspace,
    count_structural_blocks,
    get_accumulator_offset,
    get_latent_block,
    get_worker_tile_workspace,
)
from fastrater_kernels.jit import helper, inlined, parallel_kernel
from fastrater_kernels.numerics import exp, log
from fastrater_kernels.simd import LANE_COUNT, FloatVector, splat
from fastrater_kernels.tiles import (
    Tile,
    TileElements,
    accumulate_by_element,
    accumulate_pair_by_element,
    add_block_gradient,
    add_gradient,
    clear_gradient,
    evaluate_weighted_link,
    finalize_gradient,
    gather_by_element,
    gather_tile_parameters,
    load_tile_elements,
)

PERSONS_PER_BATCH = 512  # their ratings stay in cache through the three stages
TWO_NODE_RULE = 0  # a rule index
NEWTON_FIELD_COUNT = 8
(
    _LOG_LIKELIHOOD,  # the first four fields are sums over the person's ratings
    _SCORE,
    _INFORMATION,
    _UNIT_SLOPE_INFORMATION,  # the information without the factor slope^2
    _LOWER_BOUND,  # of the bracket around the mode
    _UPPER_BOUND,
    _MODE_LOG_DENSITY,  # the log posterior at the mode, by quadratic extrapolation
    _SKEW_FACTOR,  # 1 + the squared last step in SDs: skewness also causes an error of that order in the mode
) = range(NEWTON_FIELD_COUNT)
_MODE_TOLERANCE = 0.08  # in posterior SDs, on the error that remains after a Newton step, which is below step^2
_MAX_NEWTON_STEP = 2.0
_MAX_NEWTON_ITERATION_COUNT = 60
_MAX_SD_CORRECTION = 0.2  # relative


class QuadratureRules(NamedTuple):
    """Gauss-Hermite rules, in increasing order of node count."""

    max_posterior_sd: np.ndarray  # [rule]: the largest posterior SD, in logits, for which the rule is accurate
    node_counts: np.ndarray  # [rule]
    nodes: np.ndarray  # [rule, node]
    log_weights: np.ndarray  # [rule, node], for an integral without a weight function


class AbilityPosteriors(NamedTuple):
    """Each person's posterior, and the settings for computing it. The modes are the latent block of `values`."""

    mean: np.ndarray  # [person]
    variance: np.ndarray  # [person]
    rule_indices: np.ndarray  # [person]
    skew_correction: np.ndarray  # [person]: (mean - mode) / SD, under TWO_NODE_RULE
    location_variance: np.ndarray  # [value]: a location's variance in logits, times its sign; empty if negligible
    prior_precision: float
    select_rules: bool  # False keeps `rule_indices`, so that the likelihood is a smooth function of the values


class QuadratureWorkspace(NamedTuple):
    """Flat buffers for one batch of persons. `run_marginal_pass` takes them with a leading worker axis."""

    newton_state: np.ndarray  # [person, field]
    laplace_sd: np.ndarray  # [person]: 1 / sqrt(curvature); 0 until the mode has converged
    position: np.ndarray  # [node, person]: the ability at each node
    log_mass: np.ndarray  # [node, person]; under TWO_NODE_RULE, the log posterior's gradient at each node
    weight: np.ndarray  # [node, person]: posterior probabilities


class _WorkerContext(NamedTuple):
    """The inputs of a pass, with one worker's buffers."""

    design: KernelDesign
    values: np.ndarray
    abilities: AbilityPosteriors
    rules: QuadratureRules
    tile_workspace: TileWorkspace
    workspace: QuadratureWorkspace


@parallel_kernel
def run_marginal_pass(
    design: KernelDesign,
    values: np.ndarray,
    abilities: AbilityPosteriors,
    rules: QuadratureRules,
    tile_workspaces: TileWorkspace,
    workspaces: QuadratureWorkspace,
    log_likelihood: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Update `abilities` and the modes in `values`, and add to `log_likelihood` [chunk] and `gradient`.

    `get_accumulator_offset` gives the layout of `gradient`.
    """
    for worker in prange(len(tile_workspaces.link_buffer)):
        _run_worker(
            design, values, abilities, rules, tile_workspaces, workspaces, log_likelihood, gradient, int64(worker)
        )


@helper
def _run_worker(
    design: KernelDesign,
    values: np.ndarray,
    abilities: AbilityPosteriors,
    rules: QuadratureRules,
    tile_workspaces: TileWorkspace,
    workspaces: QuadratureWorkspace,
    log_likelihood: np.ndarray,
    gradient: np.ndarray,
    worker: int,
) -> None:
    tile_workspace = get_worker_tile_workspace(tile_workspaces, worker)
    workspace = QuadratureWorkspace(
        workspaces.newton_state[worker],
        workspaces.laplace_sd[worker],
        workspaces.position[worker],
        workspaces.log_mass[worker],
        workspaces.weight[worker],
    )
    context = _WorkerContext(design, values, abilities, rules, tile_workspace, workspace)
    for chunk in range(worker, len(design.chunk_boundaries) - 1, len(tile_workspaces.link_buffer)):
        chunk_stop = design.chunk_boundaries[chunk + 1]
        for person_start in range(design.chunk_boundaries[chunk], chunk_stop, PERSONS_PER_BATCH):
            person_stop = min(person_start + PERSONS_PER_BATCH, chunk_stop)
            _find_modes(context, person_start, person_stop)
            log_likelihood[chunk] += _compute_node_weights(context, person_start, person_stop)
            _add_marginal_gradient(context, person_start, person_stop, chunk, gradient)


@helper
def _find_modes(context: _WorkerContext, person_start: int, person_stop: int) -> None:
    """Find each posterior mode by bracketed Newton iteration, skipping tiles whose persons have all converged."""
    design = context.design
    newton = context.workspace.newton_state
    laplace_sd = context.workspace.laplace_sd
    latent_block = get_latent_block(design)
    row_stop = design.person_offsets[person_stop]
    for index in range(person_stop - person_start):
        laplace_sd[index] = 0
        newton[index * NEWTON_FIELD_COUNT + _LOWER_BOUND] = -np.inf
        newton[index * NEWTON_FIELD_COUNT + _UPPER_BOUND] = np.inf

    for iteration in range(_MAX_NEWTON_ITERATION_COUNT):
        for index in range(person_stop - person_start):
            for field in range(_LOWER_BOUND):
                newton[index * NEWTON_FIELD_COUNT + field] = 0
        for row in range(design.person_offsets[person_start], row_stop, LANE_COUNT):
            persons = load_tile_elements(design.data, latent_block, row, row_stop)
            has_unconverged_person = False
            for person in range(persons.min_code, persons.max_code + 1):
                has_unconverged_person |= laplace_sd[person - person_start] == 0
            if has_unconverged_person:
                _add_newton_sums(context, persons, person_start, row)

        is_last_iteration = iteration == _MAX_NEWTON_ITERATION_COUNT - 1
        converged = True
        for person in range(person_start, person_stop):
            if laplace_sd[person - person_start] == 0:
                converged &= _run_newton_step(context, person, person - person_start, is_last_iteration)
        if converged:
            return


@inlined
def _add_newton_sums(context: _WorkerContext, persons: TileElements, person_start: int, row: int) -> None:
    """Add a tile's log-likelihood, score and information, at the current modes, to its persons' Newton fields."""
    design = context.design
    newton = context.workspace.newton_state
    offset = -person_start * NEWTON_FIELD_COUNT
    tile, location_sd = _gather_structural_tile(context, row)
    location = tile.location + gather_by_element(context.values, get_latent_block(design)["start"], persons)
    for sigma_point in _get_sigma_points(context):
        derivatives = evaluate_weighted_link(
            design.link, tile, location + location_sd * sigma_point, context.tile_workspace.link_buffer, False
        )
        log_likelihood = derivatives.log_likelihood * _get_sigma_weight(context)
        score = tile.slope * derivatives.score * _get_sigma_weight(context)
        accumulate_pair_by_element(newton, offset + _LOG_LIKELIHOOD, NEWTON_FIELD_COUNT, persons, log_likelihood, score)
        unit_slope_information = derivatives.information * _get_sigma_weight(context)
        information = tile.slope * tile.slope * unit_slope_information
        accumulate_pair_by_element(
            newton, offset + _INFORMATION, NEWTON_FIELD_COUNT, persons, information, unit_slope_information
        )


@inlined
def _run_newton_step(context: _WorkerContext, person: int, index: int, is_last_iteration: bool) -> bool:
    """Update the mode of the person at `index` in the batch, and return whether it has converged.

    A step that leaves the bracket is replaced by bisection. On convergence, set the SD and, if requested, the rule.
    """
    abilities = context.abilities
    prior_precision = abilities.prior_precision
    newton = context.workspace.newton_state[index * NEWTON_FIELD_COUNT :]
    modes = context.values[get_latent_block(context.design)["start"] :]
    mode = modes[person]
    precision = newton[_INFORMATION] + prior_precision
    step = (newton[_SCORE] - prior_precision * mode) / precision
    converged = is_last_iteration or step * step * math.sqrt(max(precision, 1.0)) < _MODE_TOLERANCE
    newton[_LOWER_BOUND if step > 0 else _UPPER_BOUND] = mode
    newton[_SKEW_FACTOR] = 1 + precision * step * step
    newton[_MODE_LOG_DENSITY] = newton[_LOG_LIKELIHOOD] + 0.5 * (
        precision * step * step - prior_precision * mode * mode
    )

    mode += min(max(step, -_MAX_NEWTON_STEP), _MAX_NEWTON_STEP)
    if not converged and not newton[_LOWER_BOUND] < mode < newton[_UPPER_BOUND]:
        mode = (newton[_LOWER_BOUND] + newton[_UPPER_BOUND]) / 2
    modes[person] = mode

    if converged:
        # `precision` is from before the step. The skewness predicts the relative change in the SD along it.
        sd_change = abilities.skew_correction[person] * step * math.sqrt(precision)
        sd_correction = min(max(sd_change, -_MAX_SD_CORRECTION), _MAX_SD_CORRECTION)
        context.workspace.laplace_sd[index] = (1 + sd_correction) / math.sqrt(precision)
        if abilities.select_rules:
            mean_squared_slope = newton[_INFORMATION] / (newton[_UNIT_SLOPE_INFORMATION] + 1e-30)
            rule = TWO_NODE_RULE + (len(abilities.location_variance) > 0)
            while context.rules.max_posterior_sd[rule] ** 2 * precision < mean_squared_slope:
                rule += 1
            abilities.rule_indices[person] = rule
    return converged


@helper
def _compute_node_weights(context: _WorkerContext, person_start: int, person_stop: int) -> float:
    """Fill the nodes' posterior weights and the persons' moments, and return the batch's marginal log-likelihood."""
    design, values, abilities, rules, tile_workspace, workspace = context
    latent_block = get_latent_block(design)
    row_stop = design.person_offsets[person_stop]
    for node in range(_get_max_node_count(context, person_start, person_stop)):
        for person in range(person_start, person_stop):
            index = node * PERSONS_PER_BATCH + person - person_start
            rule = abilities.rule_indices[person]
            mode = values[latent_block["start"] + person]
            ability = mode + workspace.laplace_sd[person - person_start] * rules.nodes[rule, node]
            log_weight = rules.log_weights[rule, node]
            workspace.position[index] = ability
            workspace.weight[index] = 0
            workspace.log_mass[index] = log_weight - 0.5 * abilities.prior_precision * ability * ability

    for row in range(design.person_offsets[person_start], row_stop, LANE_COUNT):
        persons = load_tile_elements(design.data, latent_block, row, row_stop)
        node_count = _get_max_node_count(context, persons.min_code, persons.max_code + 1)
        if node_count == rules.node_counts[TWO_NODE_RULE]:
            continue
        tile, location_sd = _gather_structural_tile(context, row)
        for node in range(node_count):
            offset = node * PERSONS_PER_BATCH - person_start
            location = tile.location + gather_by_element(workspace.position, offset, persons)
            mean_log_likelihood = splat(0)
            for sigma_point in _get_sigma_points(context):
                derivatives = evaluate_weighted_link(
                    design.link, tile, location + location_sd * sigma_point, tile_workspace.link_buffer, False
                )
                mean_log_likelihood += derivatives.log_likelihood * _get_sigma_weight(context)
            accumulate_by_element(workspace.log_mass, offset, 1, persons, mean_log_likelihood)

    log_likelihood = 0.0
    for person in range(person_start, person_stop):
        if abilities.rule_indices[person] == TWO_NODE_RULE:
            log_likelihood += _integrate_by_laplace(context, person, person - person_start)
        else:
            log_likelihood += _integrate_by_quadrature(context, person, person - person_start)
    return log_likelihood


@inlined
def _integrate_by_laplace(context: _WorkerContext, person: int, index: int) -> float:
    """Set a person's two node weights and moments from `skew_correction`, and return the marginal log-likelihood."""
    abilities = context.abilities
    workspace = context.workspace
    newton_offset = index * NEWTON_FIELD_COUNT
    sd = workspace.laplace_sd[index]
    skew = min(max(abilities.skew_correction[person] * workspace.newton_state[newton_offset + _SKEW_FACTOR], -1.0), 1.0)
    workspace.weight[index] = (1 - skew) / 2
    workspace.weight[PERSONS_PER_BATCH + index] = (1 + skew) / 2
    abilities.mean[person] = workspace.position[index] + sd * (1 + skew)
    abilities.variance[person] = sd * sd
    for node in range(2):  # the prior's gradient, to which `_add_marginal_gradient` adds the ratings'
        node_index = node * PERSONS_PER_BATCH + index
        workspace.log_mass[node_index] = -abilities.prior_precision * workspace.position[node_index]
    return workspace.newton_state[newton_offset + _MODE_LOG_DENSITY] + math.log(
        sd * math.sqrt(abilities.prior_precision)
    )


@inlined
def _integrate_by_quadrature(context: _WorkerContext, person: int, index: int) -> float:
    """Set a person's node weights and moments from `log_mass`, and return the marginal log-likelihood."""
    abilities = context.abilities
    workspace = context.workspace
    position = workspace.position
    node_count = context.rules.node_counts[abilities.rule_indices[person]]
    node_indices = range(index, index + node_count * PERSONS_PER_BATCH, PERSONS_PER_BATCH)
    max_log_mass = -np.inf
    for node in node_indices:
        max_log_mass = max(max_log_mass, workspace.log_mass[node])

    mass = workspace.log_mass  # exponentiated in place
    total_mass = 0.0
    mean = 0.0
    for node in node_indices:
        mass[node] = math.exp(mass[node] - max_log_mass)
        total_mass += mass[node]
        mean += mass[node] * position[node]
    mean /= total_mass
    variance = 0.0
    for node in node_indices:
        workspace.weight[node] = mass[node] / total_mass
        variance += mass[node] / total_mass * (position[node] - mean) * (position[node] - mean)
    abilities.mean[person] = mean
    abilities.variance[person] = variance
    prior_normalizer = math.sqrt(abilities.prior_precision / (2 * math.pi))
    return max_log_mass + math.log(total_mass * workspace.laplace_sd[index] * prior_normalizer)


@helper
def _add_marginal_gradient(
    context: _WorkerContext, person_start: int, person_stop: int, chunk: int, gradient: np.ndarray
) -> None:
    """Add the posterior mean of the gradient given the ability (Fisher's identity), and update `skew_correction`."""
    design, _, abilities, _, tile_workspace, workspace = context
    row_stop = design.person_offsets[person_stop]
    for row in range(design.person_offsets[person_start], row_stop, LANE_COUNT):
        persons = load_tile_elements(design.data, get_latent_block(design), row, row_stop)
        tile, location_sd = _gather_structural_tile(context, row)
        clear_gradient(tile_workspace)
        has_two_node_rule = _has_two_node_rule(context, persons.min_code, persons.max_code + 1)
        for node in range(_get_max_node_count(context, persons.min_code, persons.max_code + 1)):
            offset = node * PERSONS_PER_BATCH - person_start
            location = tile.location + gather_by_element(workspace.position, offset, persons)
            weight = gather_by_element(workspace.weight, offset, persons) * _get_sigma_weight(context)
            for sigma_point in _get_sigma_points(context):
                derivatives = evaluate_weighted_link(
                    design.link, tile, location + location_sd * sigma_point, tile_workspace.link_buffer, True
                )
                add_gradient(tile, location, derivatives.score, weight, tile_workspace)
                if node < 2 and has_two_node_rule:
                    ability_gradient = tile.slope * derivatives.score * _get_sigma_weight(context)
                    accumulate_by_element(workspace.log_mass, offset, 1, persons, ability_gradient)
        finalize_gradient(design.link, tile, tile_workspace)
        for block_index in range(count_structural_blocks(design)):
            block = design.blocks[block_index]
            block_offset = get_accumulator_offset(design, block_index, chunk, False)
            elements = load_tile_elements(design.data, block, row, row_stop)
            add_block_gradient(design, block_index, elements, tile_workspace, gradient, block_offset, block["width"])

    for person in range(person_start, person_stop):
        if abilities.rule_indices[person] == TWO_NODE_RULE:
            index = person - person_start
            lower_gradient = workspace.log_mass[index]
            upper_gradient = workspace.log_mass[PERSONS_PER_BATCH + index]
            skew = (lower_gradient + upper_gradient) / max(lower_gradient - upper_gradient, 1e-9)
            abilities.skew_correction[person] = skew / workspace.newton_state[index * NEWTON_FIELD_COUNT + _SKEW_FACTOR]


@inlined
def _get_max_node_count(context: _WorkerContext, person_start: int, person_stop: int) -> int:
    rule = 0
    for person in range(person_start, person_stop):
        rule = max(rule, context.abilities.rule_indices[person])
    return context.rules.node_counts[rule]


@inlined
def _has_two_node_rule(context: _WorkerContext, person_start: int, person_stop: int) -> bool:
    """Return whether any of the persons uses TWO_NODE_RULE."""
    result = False
    for person in range(person_start, person_stop):
        result |= context.abilities.rule_indices[person] == TWO_NODE_RULE
    return result


@inlined
def _gather_structural_tile(context: _WorkerContext, row: int) -> tuple[Tile, FloatVector]:
    """Return the tile that starts at `row`, without its abilities, and the SD of its locations."""
    design = context.design
    link_buffer = context.tile_workspace.link_buffer
    # This comes first, because it overwrites the thresholds in `link_buffer`.
    logit_sd = _compute_logit_sd(context, row) if len(context.abilities.location_variance) else splat(0)
    tile = gather_tile_parameters(design, context.values, count_structural_blocks(design), row, link_buffer)
    return tile, logit_sd / tile.slope


@helper
def _compute_logit_sd(context: _WorkerContext, row: int) -> FloatVector:
    """Return the square root of each rating's `location_variance`, summed over the structural blocks."""
    design = context.design
    variances = context.abilities.location_variance
    link_buffer = context.tile_workspace.link_buffer
    variance = gather_tile_parameters(design, variances, count_structural_blocks(design), row, link_buffer).location
    return exp(0.5 * log(max(variance, 1e-12)))


@inlined
def _get_sigma_points(context: _WorkerContext) -> range:
    """Return the multiples of the location SD to evaluate: -1 and 1, or only 1 if that SD is 0."""
    return range(-1 if len(context.abilities.location_variance) else 1, 2, 2)


@inlined
def _get_sigma_weight(context: _WorkerContext) -> float:
    """Return the weight of each sigma point."""
    return 0.5 if len(context.abilities.location_variance) else 1.0
