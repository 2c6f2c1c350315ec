"""Two runs of Ray Train: one that succeeds, and one in which rank 1 raises.

Ray contacts outside addresses as it starts, so run this only where there is nothing but loopback.
"""

import contextlib
import sys

import ray
import ray.train
import ray.train.torch

STEPS = 12


def train(config):
    import torch

    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.rand(STEPS, 8))):
        if (ray.train.get_context().get_world_rank(), step) == (1, config["raises_at"]):
            raise ValueError("a bad shard")
        model(batch).pow(2).mean().backward()
        optimizer.step()


def fit(raises_at):
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"raises_at": raises_at},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=sys.argv[1]),
    ).fit()


if __name__ == "__main__":
    ray.init(
        "local",
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=100_000_000,
        _temp_dir=sys.argv[2],
    )
    fit(None)
    with contextlib.suppress(ray.train.TrainingFailedError):
        fit(6)
