"""NumPyro's NUTS, with one chain on each of two cores."""

import os
import time
from pathlib import Path

import jax
import numpy as np
import numpyro
from numpyro.infer import NUTS, init_to_uniform
from numpyro.infer.hmc import HMCState

from bench.adapters.numpyro_models import MODELS
from bench.adapters.nuts_layout import CHAIN_COUNT, build_dense_ratings
from bench.adapters.protocol import AdapterResult, handle_invocation, load_columns


def sample_posterior(
    data_path: Path, model: str, warmup: int, draws: int, convention: str = "default"
) -> AdapterResult:
    """Return the draws [chain, draw, ...] by name, `seconds` with compilation, and `sampling_seconds` without it."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="  # the default fusion can allocate tens of GB
    numpyro.set_host_device_count(CHAIN_COUNT)
    ratings = build_dense_ratings(load_columns(data_path))
    declare_model = MODELS[convention][model]
    nuts = NUTS(lambda: declare_model(ratings), init_strategy=init_to_uniform(radius=0.3))

    def run_transition(state: HMCState, _: None) -> tuple[HMCState, dict[str, jax.Array]]:
        state = nuts.sample(state, (), {})
        return state, state.z

    def run_chain(key: jax.Array) -> dict[str, jax.Array]:
        """Do the work of `MCMC.run` in one function, which can be compiled ahead of time."""
        _, positions = jax.lax.scan(run_transition, nuts.init(key, warmup), length=warmup + draws)
        return jax.vmap(nuts.postprocess_fn((), {}))({name: values[warmup:] for name, values in positions.items()})

    keys = jax.random.split(jax.random.PRNGKey(0), CHAIN_COUNT)
    start_time = time.perf_counter()
    run_chains = jax.pmap(run_chain).lower(keys).compile()
    sampling_start_time = time.perf_counter()
    posterior = {name: np.asarray(values) for name, values in run_chains(keys).items()}
    end_time = time.perf_counter()
    return posterior | {"seconds": end_time - start_time, "sampling_seconds": end_time - sampling_start_time}


if __name__ == "__main__":
    handle_invocation(sample_posterior)
