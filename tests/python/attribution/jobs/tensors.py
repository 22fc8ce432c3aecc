"""Allocates in every way that the ledger should see, on the device given. Lines are marked `# at: NAME`."""

import io
import json
import sys
from dataclasses import asdict

import numpy
import torch
from torch.utils.checkpoint import checkpoint

import caulk
from caulk._native import ledger, parking

DEVICE = sys.argv[1]
MEMORY = "host" if DEVICE == "cpu" else "cuda:0"
results = {}


def place(site_id):
    site = ledger.site(site_id)
    call = site.backward_call and site.backward_call.line
    return {"line": site.line.frame and site.line.frame.line, "origin": site.line.origin, "call": call}


def charged(memory, address):
    for block in ledger.live_blocks(memory):
        if block.address <= address < block.address + block.bytes:
            return place(block.site) | {"bytes": block.bytes}
    return None


def follow(name, memory, tensor):
    """Records where a tensor is charged, and whether its block goes when it does."""
    address = tensor.data_ptr()
    results[name] = charged(memory, address)
    tensor.set_()
    results[name]["gone"] = charged(memory, address) is None


def host_memory():
    saved = io.BytesIO()
    torch.save(torch.ones(1000), saved)
    saved.seek(0)
    follow("tensor", "host", torch.ones(1000))  # at: tensor
    follow("loaded", "host", torch.load(saved))  # at: loaded
    follow("shared", "shared", torch.ones(1000).share_memory_())  # at: shared
    follow("numpy", "python", torch.from_numpy(numpy.ones(1000, "float32")))  # at: numpy
    loader = torch.utils.data.DataLoader([torch.ones(500)] * 2, batch_size=2, num_workers=1)
    follow("batch", "shared", next(iter(loader)))  # at: batch
    if DEVICE == "cuda":
        follow("pinned", "pinned", torch.ones(1000).pin_memory())  # at: pinned
        copy = torch.ones(1000, device="cuda").to("cpu", non_blocking=True)  # at: copied
        results["is_pinned"] = copy.is_pinned()
        follow("copied", "pinned", copy)


def nested(depth, make):
    return nested(depth - 1, make) if depth else make()


def deep_stacks():
    """For each kept block: its line, whether its stack is cut, and whether it reaches this function."""

    def stack_of(tensor):
        block = next(block for block in ledger.live_blocks("host") if block.address == tensor.data_ptr())
        site = ledger.site(block.site)
        return [
            site.line.frame.line,
            site.truncated,
            "deep_stacks" in [each.function for each in site.frames],
        ]

    def keep(size, through):
        kept = [nested(40, lambda: through(size)) for _ in range(4)]  # at: through
        return list(map(stack_of, kept))

    def directly(size):
        return torch.empty(size)  # at: directly

    wrapped = torch.empty
    for _ in range(20):
        wrapped = torch.no_grad()(wrapped)
    results["deep"] = {"tiny": keep(4, directly), "large": keep(4096, directly), "library": keep(4, wrapped)}


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x

    @staticmethod
    def backward(ctx, gradient):
        return gradient + gradient  # at: custom


def backward():
    names = ["sine", "view", "custom", "checkpointed", "copied_gradient"]
    leaves = {name: torch.ones(1024, device=DEVICE, requires_grad=True) for name in names}
    sine = leaves["sine"].sin()  # at: sine
    view = leaves["view"][:8]  # at: view
    custom = Twice.apply(leaves["custom"])
    checkpointed = checkpoint(
        lambda x: x.cos(),  # at: checkpointed
        leaves["checkpointed"],
        use_reentrant=True,
    )
    # The gradient of a sum is a view, which AccumulateGrad copies; no line made that node.
    loss = sine.sum() + view.sum() + custom.sum() + checkpointed.sum() + leaves["copied_gradient"].sum()
    parking.park(False)  # It leaves this thread's number.
    results["node_line"] = ledger.node_lines([sine.grad_fn._sequence_nr()])[0].frame.line
    loss.backward()  # at: backward
    results["gradients"] = {name: charged(MEMORY, leaf.grad.data_ptr()) for name, leaf in leaves.items()}


def epochs():
    layers = [torch.nn.Linear(256, 256, device=DEVICE).requires_grad_(False) for _ in range(5)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    kept, cache, results["epochs"] = [], torch.ones(0, device=DEVICE), []
    for layer in layers:
        layer.requires_grad_(True)
        for _ in range(4):
            kept.append(torch.ones(2**15, device=DEVICE))  # at: leak
            cache = torch.cat([cache, kept[-1]])  # at: cache
            torch.ones(2**22, device=DEVICE)  # at: spike
            optimizer.zero_grad()
            model(torch.ones(8, 256, device=DEVICE)).sum().backward()
            optimizer.step()  # at: step
        results["epochs"].append(asdict(ledger.close_epoch().usage[MEMORY]))
    (leak,) = (trend for trend in ledger.open_epoch().usage[MEMORY].trends if trend.verdict == "leak")
    blocks = ledger.live_blocks(MEMORY, [leak.line.id])
    results["leaked_blocks_match"] = {block.address for block in blocks} == {t.data_ptr() for t in kept}
    results["leaked_births"] = sorted(block.epoch for block in blocks)
    results["limited_blocks"] = len(ledger.live_blocks(MEMORY, [leak.line.id], limit=3))
    kept.clear()
    results["final"] = asdict(ledger.close_epoch(final=True).usage[MEMORY])


def refusal():
    try:
        torch.empty(2**40, device="cuda")  # at: refused
    except torch.OutOfMemoryError as error:
        return str(error).splitlines()[1:]


def out_of_memory_before_any_trend():
    kept = []
    for _ in range(2):
        kept.append(torch.empty(2**24, device="cuda"))  # at: kept
        ledger.close_epoch()
    results["refusal_after_two_epochs"] = refusal()


def pluggable():
    """Nothing but the two functions is given to torch. Sites start by themselves."""
    allocator = torch.cuda.CUDAPluggableAllocator(caulk.library_path(), "caulk_malloc", "caulk_free")
    torch.cuda.change_current_allocator(allocator)
    follow("pluggable", MEMORY, torch.ones(1000, device="cuda"))  # at: pluggable
    results["first_refusal"] = refusal()


if __name__ == "__main__":
    if DEVICE == "cuda":
        pluggable()
    results["off"] = {part: why for part, why in ledger.start_attribution().items() if why}
    host_memory()
    deep_stacks()
    backward()
    epochs()
    if DEVICE == "cuda":
        out_of_memory_before_any_trend()
    results["user_files"] = [
        ledger.is_user_file(module.__file__) for module in (sys.modules[__name__], torch, json, ledger)
    ]
    print(json.dumps(results))
