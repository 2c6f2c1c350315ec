"""A DDP job that knows nothing of gpuvitals, and trains until it is killed."""

import time

import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.ones(100, 4), batch_size=2)
while True:
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        time.sleep(0.2)
        optimizer.step()
