"""Leaking jobs under the real trainers, with caulk's callbacks. Prints what reached their trackers."""

import json
import os
import sys

import lightning
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import caulk
from caulk import huggingface
from caulk import lightning as caulk_lightning

EPOCHS, BATCHES = 5, 4
kept = []


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, inputs):
        kept.append(torch.ones(2**16))
        return {"loss": self.layer(inputs).square().mean()}

    def training_step(self, batch):
        return self(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def with_lightning(folder):
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        callbacks=[caulk_lightning.CaulkCallback()],
        logger=lightning.pytorch.loggers.TensorBoardLogger(folder),
        log_every_n_steps=2,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(BATCHES, 4)))
    return {}


def with_hugging_face(folder):
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=1,
        logging_steps=2,
        save_strategy="no",
        report_to=["tensorboard"],
    )
    data = [{"inputs": torch.ones(4)}] * BATCHES
    trainer = transformers.Trainer(
        Model(), arguments, train_dataset=data, callbacks=[huggingface.CaulkCallback()]
    )
    trainer.train()
    return {"history": trainer.state.log_history}


def tracked(folder):
    """Each scalar's steps and values, as TensorBoard reads them."""
    series = {}
    for directory, _, files in os.walk(folder):
        if any("tfevents" in name for name in files):
            events = EventAccumulator(directory).Reload()
            for tag in events.Tags()["scalars"]:
                series[tag] = [[event.step, event.value] for event in events.Scalars(tag)]
    return series


def in_child(name, train, **variables):
    """Each trainer starts in a process in which caulk is still off."""
    sys.stdout.flush()
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    os.environ.update(variables, CAULK_DIR=f"{name}-reports")
    seen = train(name) | {"tracked": tracked(name), "metrics": caulk.metrics()}
    with open(f"{name}.json", "w") as file:
        json.dump(seen, file)
    os._exit(0)


transformers.Trainer  # noqa: B018 (imported once, for both children)
in_child("lightning", with_lightning)
in_child("huggingface", with_hugging_face)
in_child("refused", with_lightning, CAULK="0")
