"""Damages the stored reports at random."""

import functools
import json
import random

from reports.samples import HOSTILE, STORED

NUMBERS = [0, 1, -1, 3, 0.5, -0.0, 1e-300, 1e18, 1e308, 2**31, 2**63 - 1, 1 - 2**63, 2**64, 10**30]
WORDS = [
    *("", " ", "\n", HOSTILE, "\ud800", "\x9b", "größe", "x" * 30_000, "%s{0}"),
    *("epoch", "exit", "oom", "warning", "time", "steps", "leak", "held", "filling", "truncated", "cgroup"),
    *("host", "cuda:7", "cuda:", "cuda:-1", "cuda:٣", "cuda:²", "cuda:" + "9" * 30, "__proto__"),
]
OTHERS = [None, True, False, float("nan"), float("inf"), [], {}, [[]], [None], [{}], {"": {}}]
FIELDS = ["folded", "final", "amends", "epochs_left", "holder", "exception", "private", "blocks", "note"]
BYTES = [
    b"\n",
    b"\r",
    b"\0",
    b"\xff",
    b"\xef\xbb\xbf",
    b'"',
    b"\\",
    b"\\u",
    b"{",
    b"]",
    b"-",
    b"e999",
    b"[" * 2000,
]


def places(value, path=()):
    """Each container and key, named without indices, so that a long list does not take every draw."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        name = (*path, key) if isinstance(key, str) else (*path, "*")
        yield name, value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key], name)


def change_values(rng, line):
    fields = json.loads(line)
    by_name = {}
    for name, container, key in places(fields):
        by_name.setdefault(name, []).append((container, key))
    for spots in rng.sample(list(by_name.values()), rng.choice([1, 1, 2, 4])):
        container, key = rng.choice(spots)
        old, draw = container[key], rng.random()
        if draw < 0.7:  # A value of the right type gets past the decoder, to all that follows it.
            alike = {str: WORDS, bool: [True, False], list: [[]], dict: [{}]}.get(type(old), NUMBERS)
            container[key] = rng.choice(alike)
        elif draw < 0.8 or not isinstance(container, dict):
            container[key] = rng.choice(OTHERS + NUMBERS + WORDS)
        elif draw < 0.9:
            container[rng.choice(WORDS)] = old
        else:
            container[rng.choice(FIELDS)] = rng.choice([True, *NUMBERS])
    return json.dumps(fields).encode() + b"\n"


def change_bytes(rng, text):
    start = rng.randrange(len(text) + 1)
    inserted = rng.choice([b"", rng.randbytes(rng.randrange(4)), rng.choice(BYTES)])
    return text[:start] + inserted + text[start + rng.choice([0, 1, 1, 50, len(text)]) :]


def damaged(rng, lines):
    """A few of the lines, mostly in order, and mostly with the last."""
    chosen = sorted(rng.sample(range(len(lines)), min(rng.randint(1, 4), len(lines))))
    lines = [lines[index] for index in chosen] + lines[len(lines) - rng.randrange(3) :]
    if rng.random() < 0.1:
        rng.shuffle(lines)
    text = b"".join(change_values(rng, line) if rng.random() < 0.6 else line for line in lines)
    return change_bytes(rng, text) if rng.random() < 0.3 else text


@functools.cache
def stored_runs():
    folders = sorted(each for each in STORED.iterdir() if each.is_dir())
    return [
        [file.read_bytes().splitlines(keepends=True) for file in sorted(folder.glob("*.jsonl"))]
        for folder in folders
    ]


def write_run(folder, seed):
    """Replaces the report files in a folder with one to three damaged ones."""
    for file in folder.glob("*.jsonl"):
        file.unlink()
    rng = random.Random(seed)
    run = rng.choice(stored_runs())
    for index in range(rng.choice([1, 1, 2, 3])):
        (folder / f"{index}.jsonl").write_bytes(damaged(rng, run[index % len(run)]))
