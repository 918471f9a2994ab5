"""Fits a linear model. Each process trains on samples of its own, and all end with the same weights."""

import argparse
import os
import socket
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist


def parse(text: str) -> tuple[torch.Tensor, torch.Tensor]:
    table = torch.tensor([[float(field) for field in line.split()] for line in text.splitlines()])
    return table[:, :2], table[:, 2:]


def fetch(seed: int) -> str:
    ranks = (line.split() for line in Path(os.environ["PODWRIGHT_HOSTS"]).read_text().splitlines())
    host = next(host for _, role, host in ranks if role == "data")
    while True:
        try:
            with socket.create_connection((host, int(os.environ["DATA_PORT"]))) as connection:
                connection.sendall(f"{seed}\n".encode())
                return connection.makefile().read()
        except OSError:
            # The helper may start later than this rank.
            time.sleep(0.5)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    steps = parser.parse_args().steps

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    inputs, targets = parse(fetch(seed=rank))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    # One write, since the processes of a pod share their output.
    print(f"process {rank} of {world} has weights {weights}\n", end="")
    if rank == 0:
        inputs, targets = parse(subprocess.check_output(["generator", "print"], text=True))
        print(f"held-out loss {torch.nn.functional.mse_loss(model.module(inputs), targets).item():.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
