"""One of two ranks. It trains a model compiled and in eager, and saves the weights: data_parallel.py RANK FOLDER."""

import copy
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
warnings.filterwarnings("error", "hipgraph leaves")
store = distributed.FileStore(str(folder / "store"), 2)
distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))

torch.manual_seed(0)
initial = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(), nn.Linear(128, 3000))
initial.extend([nn.Tanh(), nn.Linear(3000, 5)])
torch.manual_seed(1 + rank)
batches = [(torch.randn(4, 3, 6, 6), torch.randint(5, (4,))) for _ in range(5)]

weights = {"initial": list(initial.parameters())}
for name in ("eager", "compiled"):
    # With several buckets, Dynamo cuts the graph so that their exchange overlaps the backward pass.
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(initial), bucket_cap_mb=1)
    if name == "compiled":
        model = torch.compile(model, backend="hipgraph", options={"engine": "opencl"})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    weights[name] = list(model.parameters())
torch.save(weights, folder / f"{rank}.pt")
distributed.destroy_process_group()
