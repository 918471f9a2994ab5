"""A data-parallel training that saves only when it is told to stop, and resumes exactly."""

import hashlib
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS = 1500
output = Path(os.environ["PODWRIGHT_OUTPUT"])
attempt = int(os.environ["PODWRIGHT_ATTEMPT"])
rank = int(os.environ["RANK"])
checkpoint = output / "checkpoint.pt"

signals: list[int] = []
signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
torch.set_num_threads(1)
torch.manual_seed(0)
dist.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
velocity = torch.zeros(sum(weights.numel() for weights in model.parameters()))
first_step = 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    velocity, first_step = saved["velocity"], saved["step"]

for step in range(first_step, STEPS):
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(2 * step + rank))
    loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    # The wish to stop travels with the gradients, so all ranks stop after the same step.
    shared = torch.cat([*(gradient.flatten() for gradient in gradients), torch.tensor([float(len(signals))])])
    dist.all_reduce(shared)
    velocity = 0.9 * velocity + shared[:-1]
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - 0.001 * velocity
    torch.nn.utils.vector_to_parameters(weights, model.parameters())
    if step == first_step:
        (output / f"resumed-{attempt}-{rank}").write_text(f"{first_step}\n")
    if shared[-1] > 0:
        # Only the rank that was signalled saves, and it needs its grace for that.
        if signals:
            time.sleep(1)
            draft = output / f"draft-{rank}"
            torch.save({"model": model.state_dict(), "velocity": velocity, "step": step + 1}, draft)
            draft.replace(checkpoint)
        # Neither a clean exit nor a crash may be mistaken for the cause.
        os._exit(attempt % 2)
    if os.environ["PACED"] == "yes" and not (output / "hurry").exists():
        time.sleep(0.5)

(output / f"weights-{rank}").write_text(hashlib.sha256(weights.numpy().tobytes()).hexdigest())
dist.barrier()
dist.destroy_process_group()
