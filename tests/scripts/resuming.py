"""Saves after every step, and resumes from the folder. Its arguments are that and the last step."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

import shardir

folder, last = Path(sys.argv[1]), int(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
shardir.distribute(model, zero=3, mesh=shardir.Mesh(dp=int(os.environ.get("DP", 2))))
done = shardir.load(folder, model, optimizer) if (folder / ".metadata").exists() else 0
print(f"process {os.getpid()} starts after step {done}", flush=True)

for step in range(done + 1, last + 1):
    batch = torch.randn(8, 6, generator=torch.Generator().manual_seed(step))
    model(batch.to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    shardir.save(folder, model, optimizer, extras=step, background=step % 2 == 0)
    print(f"step {step}", flush=True)
    if step == int(os.environ.get("FAIL_AT", 0)):
        sys.exit(3)
print(f"the sum is {sum(weight.sum().item() for weight in model.parameters()):.4f}")
