"""Adds up one number from each process."""

import os

from mpi4py import MPI

world = MPI.COMM_WORLD
total = world.allreduce((world.rank + 1) * int(os.environ["SCALE"]))
hosts = set(world.allgather(MPI.Get_processor_name()))
if world.rank == 0:
    print(f"sum {total} from {world.size} processes on {len(hosts)} hosts")
