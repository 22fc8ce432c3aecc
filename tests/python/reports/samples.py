"""Records as a job would write them, for situations that are too large or too rare to run."""

import json
from pathlib import Path

MIB = 2**20
STORED = Path(__file__).with_name("format_1")
STAMP = {"format": 1, "run": "20261225-0630-k3f", "host": "node7", "rank": 0, "pid": 4242, "mode": "pool"}
LEAK = {
    "id": "f1",
    "verdict": "leak",
    "memory": "cuda:0",
    "bytes": 5283840,
    "bytes_per_epoch": 1320960,
    "sites": [{"file": "/home/me/train.py", "line": 30, "function": "forward", "bytes": 5283840}],
    "holder": "model.trail.grad_fn",
    "search": "complete",
    "fix": {"file": "/home/me/train.py", "line": 35, "advice": "store where.detach()"},
}
# A terminal's escape and bell, a change of writing direction, an end to the page's script, and markup.
HOSTILE = '\x1b[2J\x07\u202e</script><img src=x onerror="document.title=1">'
HOSTILE_AS_TEXT = '\\x1b[2J\\x07\\u202e</script><img src=x onerror="document.title=1">'


def record(kind, **fields):
    return json.dumps(STAMP | {"kind": kind} | fields)


def epoch(number, findings=(), slices=64, device="cuda:0", **changes):
    site = {"file": "/home/me/train.py", "line": 27, "function": "forward", "bytes": slices * MIB}
    usage = {"live": 20 * MIB, "peak": (slices + 20) * MIB, "peak_sites": [site | {"blocks": slices}]}
    fields = {"epoch": number, "epoch_source": "dataloader", "usage": {device: usage}}
    return record("epoch", **fields | {"findings": list(findings)} | changes)


def save(path, *lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def save_rank(folder, rank, findings=(), *, epochs=4, ending=("exit", {}), pid=None, **changes):
    """Each rank has its own device. `ending` is the kind and the fields of a last record, or None."""
    stamp, device = {"rank": rank, "pid": pid or 5000 + rank}, f"cuda:{rank % 8}"
    own = [finding | {"memory": device, "id": f"f{rank}.{index}"} for index, finding in enumerate(findings)]
    lines = [epoch(number, own, device=device, **stamp, **changes) for number in range(epochs)]
    lines += [record(ending[0], **stamp, **ending[1])] if ending else []
    save(folder / f"{stamp['pid']}.jsonl", *lines)
