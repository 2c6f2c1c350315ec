"""Trains alone until it is killed, with a module that only its image's PYTHONPATH can find."""

import os
import sys
import time

import recipe
import torch

print("PYTHONPATH is", os.environ["PYTHONPATH"], flush=True)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=recipe.RATE)
for step in range(100_000):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    time.sleep(0.1)
    if step == 20 and "--die" in sys.argv:
        os.kill(os.getpid(), 9)
