"""Adds up one number from each process."""

import os

import jax
from jax.experimental import multihost_utils

# JAX reads JAX_COORDINATOR_ADDRESS itself, but not these two.
jax.distributed.initialize(
    num_processes=int(os.environ["JAX_NUM_PROCESSES"]),
    process_id=int(os.environ["JAX_PROCESS_ID"]),
    cluster_detection_method="deactivate",
)
print(f"sum {multihost_utils.process_allgather(jax.numpy.array(jax.process_index() + 1)).sum()}")
