"""One small language model, trained or run with any mix of options. Each run is a forked child.

Its argument is JSON: the options of each run, by name. A run's batch may be `[other, factor, more]`,
for `int(fits / factor) + more` with the `fits` of that other run. `share` is how much of the GPU it may use.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch._dynamo  # The first optimizer would import it in each child.
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

DEVICE = os.environ.get("DEVICE", "cuda")
MODELS = []  # Three steps can be over before the analysis has had a turn.


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
        return self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.attention, self.after = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        x = x + self.attention(self.before(x))
        return x + self.mlp(self.after(x))


class Adapted(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.down, self.up = nn.Linear(frozen.in_features, 8), nn.Linear(8, frozen.out_features)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


class Model(nn.Module):
    def __init__(self, width=256, depth=6, words=512, is_checkpointed=False, chunks=1):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.is_checkpointed, self.chunks = is_checkpointed, chunks

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x)
        if self.chunks == 1:
            return self.loss(x, ids)
        parts = zip(x.chunk(self.chunks, 1), ids.chunk(self.chunks, 1), strict=True)
        return sum(checkpoint(self.loss, *part, use_reentrant=False) for part in parts)

    def loss(self, x, ids):
        return functional.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def build(model, dtype, is_adapted, wrapper):
    with torch.device(DEVICE):
        model = Model(**model).to(getattr(torch, dtype))
        for block in model.requires_grad_(False).blocks if is_adapted else ():
            block.attention.qkv = Adapted(block.attention.qkv)
    if wrapper == "ddp":
        distributed.init_process_group("gloo", rank=0, world_size=1, store=distributed.HashStore())
        # Otherwise it sorts its buckets by a list that it reads back, and the simulator keeps no bytes.
        return nn.parallel.DistributedDataParallel(model, init_sync=False, find_unused_parameters=True)
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore

        distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        for module in (*model.blocks, model):
            fully_shard(module, mesh=distributed.init_device_mesh("cuda", (2,)))
        model.blocks[0].mlp.register_forward_pre_hook(have_weights_counted)
        model.blocks[3].mlp.register_full_backward_pre_hook(have_weights_counted)
    return torch.compile(model, backend="aot_eager") if wrapper == "compile" else model


def have_weights_counted(*_):
    """The analysis may count them at any moment, even while a block's are gathered. A new model makes it."""
    with ThreadPoolExecutor() as pool:
        pool.submit(nn.Linear(1, 1), torch.ones(1)).result()
    time.sleep(0.1)


def local_bytes(tensors):
    local = (getattr(each, "_local_tensor", each) for each in tensors)
    return sum(each.nbytes for each in local if each.device.type == DEVICE)


def work(
    batch=16,
    lengths=(256,) * 3,
    model=(),
    dtype="float32",
    optimizer="AdamW",
    settings=(),
    accumulate=1,
    is_mixed=False,
    is_adapted=False,
    wrapper=None,
    has_graph=True,
    gathers=False,
):
    """With no optimizer it only evaluates. Returns the true bytes of its parameters and optimizer state."""
    model = build(dict(model), dtype, is_adapted, wrapper).train(bool(optimizer))
    MODELS.append(model)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = optimizer and getattr(torch.optim, optimizer)(trained, **dict(settings))
    outputs = []
    for length in lengths:
        for _ in range(accumulate):
            ids = torch.zeros(batch, length, dtype=torch.long, device=DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, is_mixed), torch.set_grad_enabled(has_graph):
                loss = model.blocks[0](model.embedding(ids)) if gathers else model(ids)
            if optimizer:
                loss.backward()
            if gathers:
                outputs.append(loss)
            del loss
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
    state = [each for one in optimizer.state.values() for each in one.values()] if optimizer else []
    return {"parameters": local_bytes(model.parameters()), "optimizer": local_bytes(state)}


def run(name, options):
    if share := options.pop("share", None):
        torch.cuda.set_per_process_memory_fraction(share)
    os.dup2(os.open(f"{name}.stderr", os.O_WRONLY | os.O_CREAT), 2)
    try:
        result = {"truth": work(**options)}
    except torch.OutOfMemoryError as error:
        result = {"error": str(error)}
    Path(f"{name}.result").write_text(json.dumps(result))


def outcome(name, options):
    child = multiprocessing.get_context("fork").Process(target=run, args=(name, options))
    child.start()
    child.join()
    files = Path().rglob(f"*-{child.pid}.jsonl")
    found = {"records": [json.loads(line) for file in files for line in file.read_text().splitlines()]}
    with contextlib.suppress(FileNotFoundError):
        found |= json.loads(Path(f"{name}.result").read_text())
    kind = "oom" if "error" in found else "exit"
    last = [record for record in found["records"] if record["kind"] == kind][-1:]
    usage = last[0]["usage"].get("cuda:0" if DEVICE == "cuda" else "host") if last else None
    return found | {"status": child.exitcode, "usage": usage, "stderr": Path(f"{name}.stderr").read_text()}


def main():
    outcomes = {}
    for name, options in json.loads(sys.argv[1]).items():
        if isinstance(options.get("batch"), list):
            other, factor, more = options["batch"]
            options["batch"] = (
                int((outcomes[other]["usage"]["anatomy"]["batch"]["fits"] or 0) / factor) + more
            )
        outcomes[name] = outcome(name, options)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
