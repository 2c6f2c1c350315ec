"""Tiny jobs on the real frameworks, and loops that have none. All are forked from one import.

In most, rank 1 is late from its tenth step on, until the test has seen the verdict.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import deepspeed
import lightning
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

WORK, LATENESS, PAUSE = 0.1, 0.3, 0.5
BATCH, TOKENS = 4, 8
ENDLESS = 100_000


def rank():
    return int(os.environ.get("RANK", 0))


def be_late(step):
    if rank() == 1 and step >= 10:
        time.sleep(LATENESS)


def is_told_to_end():
    told = torch.tensor(float(Path(f"{sys.argv[0]}.end").exists()))
    dist.all_reduce(told)
    return bool(told)


def steps():
    for step in range(1, ENDLESS):
        yield step
        if is_told_to_end():
            return


def tiny_model():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def zero(stage):
    config = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "zero_optimization": config,
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_accumulation_steps": 2,
    }


def on_zero(stage):
    deepspeed.init_distributed("gloo")
    model = tiny_model()
    weights = list(model.parameters())
    groups = [{"params": weights[0::2]}, {"params": weights[1::2], "weight_decay": 0}]
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=zero(stage)
    )
    batches = iter(DataLoader(torch.rand(ENDLESS, 8), BATCH))
    for step in steps():
        time.sleep(WORK)
        be_late(step)
        for _ in range(2):
            engine.backward(engine(next(batches)).pow(2).mean())
            engine.step()
    engine.save_checkpoint(sys.argv[0])
    return {"steps": engine.global_steps, "samples": engine.global_steps * 2 * BATCH}


def zero2():
    return on_zero(2)


def zero3():
    return on_zero(3)


class Texts(Dataset):
    def __init__(self, length, seconds=0.0):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        ids = torch.full((TOKENS,), index % 16)
        return {"input_ids": ids, "labels": ids}


class SlowToSave:
    """Makes each checkpoint take a known time."""

    def __reduce__(self):
        time.sleep(PAUSE)
        return int, ()


class Pacing(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        time.sleep(WORK)
        be_late(state.global_step)

    def on_step_end(self, args, state, control, **_):
        control.should_evaluate = control.should_save = state.global_step == 5
        control.should_training_stop = is_told_to_end() and state.global_step > 5


def with_trainer(**options):
    config = GPT2Config(vocab_size=16, n_positions=TOKENS, n_embd=8, n_layer=1, n_head=1)
    arguments = TrainingArguments(
        sys.argv[0],
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=ENDLESS,
        weight_decay=0.1,
        optim="adamw_torch",
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    trainer = Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=Texts(ENDLESS),
        eval_dataset=Texts(4, PAUSE / 2),
        callbacks=[Pacing()],
    )
    trainer.train()
    done = trainer.state.global_step
    return {"steps": done, "samples": done * 2 * BATCH, "tokens": done * 2 * BATCH * TOKENS}


def trainer():
    return with_trainer()


def trainer_on_zero():
    deepspeed.init_distributed("gloo")
    return with_trainer(deepspeed=zero(2))


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny_model()

    def training_step(self, batch, index):
        time.sleep(WORK)
        be_late(self.global_step)
        self.trainer.should_stop = is_told_to_end() and self.global_step > 5
        return self.model(batch).pow(2).mean()

    def validation_step(self, batch, index):
        if self.global_step == 5:
            time.sleep(PAUSE)

    def on_validation_end(self):
        if self.global_step == 5:
            self.trainer.save_checkpoint("lit.ckpt")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["slow"] = SlowToSave()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def on_lightning():
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        val_check_interval=5,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    loaders = (DataLoader(torch.rand(rows, 8), BATCH) for rows in (ENDLESS, 2 * BATCH))
    trainer.fit(Lit(), *loaders)
    return {"steps": trainer.global_step, "samples": trainer.global_step * BATCH}


def own_optimizer():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(tiny_model())
    for step in range(1, ENDLESS):
        with model.no_sync():
            model(torch.rand(8)).sum().backward()
        time.sleep(WORK)
        be_late(step)
        ends = is_told_to_end()
        model(torch.rand(8)).sum().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
                weight.grad = None
        if ends:
            break
    return {"steps": step}


@torch.no_grad()
def inference():
    dist.init_process_group("gloo")
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = parallelize_module(tiny_model(), dist.init_device_mesh("cpu", (2,)), plan)
    for step in steps():
        prompt = torch.rand(1, 8)
        dist.broadcast(prompt, 0)
        time.sleep(WORK)
        be_late(step)
        model(prompt).sum().item()
    return {"steps": step - 1}  # The model is found during the first.


JOBS = (zero2, zero3, trainer, trainer_on_zero, on_lightning, own_optimizer, inference)


def run_rank(job, number, port):
    place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_PORT=str(port))
    sys.argv[0] = job.__name__
    Path(f"{job.__name__}.{number}.json").write_text(json.dumps(job()))
    time.sleep(1)  # Peers get time to read the last message.


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
    for port, job in enumerate(JOBS, 29500):
        for number in range(2):
            multiprocessing.get_context("fork").Process(
                target=run_rank, args=(job, number, port)
            ).start()
    signal.pause()
