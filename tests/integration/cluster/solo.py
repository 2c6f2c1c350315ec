"""Trains alone until it is killed, with a module that only its image's PYTHONPATH can find."""

import os
import time

import recipe
import torch

print("PYTHONPATH is", os.environ["PYTHONPATH"], flush=True)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=recipe.RATE)
while True:
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    time.sleep(0.1)
