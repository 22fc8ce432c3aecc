"""Small real jobs under Hugging Face Trainer, accelerate and Lightning. Prints what each saw of memory."""

import csv
import json

import accelerate
import lightning
import simgpu
import torch
import transformers

MIB = 1 << 20


def hugging_face():
    configuration = transformers.BertConfig(
        vocab_size=100, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    transformers.BertForSequenceClassification(configuration).save_pretrained("model")
    # Loading onto a GPU reads the allocator's statistics, and warms it up.
    model = transformers.BertForSequenceClassification.from_pretrained(
        "model", device_map="cuda", use_kernels=False
    )
    data = [{"input_ids": torch.zeros(16, dtype=torch.long), "labels": 0}] * 16
    arguments = transformers.TrainingArguments(
        "trainer",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        skip_memory_metrics=False,
        torch_empty_cache_steps=3,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    outcome = transformers.Trainer(model, arguments, train_dataset=data).train()
    return {"steps": outcome.global_step, "allocated": outcome.metrics["train_mem_gpu_alloc_delta"]}


def batch_size_search():
    @accelerate.find_executable_batch_size(starting_batch_size=2400)
    def run(batch_size):
        torch.empty(batch_size, MIB, dtype=torch.uint8, device="cuda")
        return batch_size

    return run()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def with_lightning():
    logger = lightning.pytorch.loggers.CSVLogger("logs")
    trainer = lightning.Trainer(
        accelerator="gpu",
        max_epochs=2,
        callbacks=[lightning.pytorch.callbacks.DeviceStatsMonitor()],
        logger=logger,
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Regression(), torch.utils.data.DataLoader(torch.zeros(16, 64), batch_size=4))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    column = "DeviceStatsMonitor.on_train_batch_end/allocated_bytes.all.current"
    return {"steps": trainer.global_step, "allocated": max(float(row[column] or 0) for row in rows)}


seen = {"trainer": hugging_face(), "lightning": with_lightning(), "batch_size": batch_size_search()}
print(json.dumps(seen | {"native_allocations": simgpu.counts().get("cuMemAlloc", 0)}))
