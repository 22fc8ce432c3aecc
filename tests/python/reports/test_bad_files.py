"""Report files as editors, other versions and accidents leave them give the right result, or the cause."""

import gzip
import os
import sys

import pytest
from reports.samples import LEAK, MIB, STORED, epoch, record, save

pytestmark = pytest.mark.any_torch

HABITS = {
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "a byte-order mark": lambda text: b"\xef\xbb\xbf" + text,
    "a mark on a blank line": lambda text: b"\xef\xbb\xbf\r\n" + text,
    "blank lines": lambda text: b"\n \n" + text.replace(b"\n", b"\n\t\r\n\n"),
    "no last line ending": lambda text: text.rstrip(),
    "an unknown kind": lambda text: text + record("omen", usage=3).encode() + b"\n",
    "unknown fields": lambda text: text.replace(b'"bytes":', b'"colour":[{"red":null}],"bytes":'),
    "an unknown verdict": lambda text: text.replace(b'"findings":[{', b'"findings":[{"verdict":"odd"},{'),
}


@pytest.mark.parametrize("habit", HABITS)
def test_harmless_changes_make_no_difference(report, tmp_path, habit):
    (original,) = (STORED / "host").glob("*.jsonl")
    changed = tmp_path / "größe 数据" / os.fsdecode(b"caf\xe9.jsonl")
    changed.parent.mkdir()
    changed.write_bytes(HABITS[habit](original.read_bytes()))
    assert changed.read_bytes() != original.read_bytes()
    assert report() == report(path=original)


def test_a_torn_last_line_is_named(report, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{epoch(0, [LEAK])}\n{epoch(1)[:50]}")
    output = report()
    assert "model.trail" in output.out
    assert output.err == f"caulk report: {tmp_path}/a.jsonl:2: skipped, as the job ended while writing it\n"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (epoch("three"), "`epoch` has a value of the wrong kind"),
        (epoch(1, usage={"cuda:0": {"live": 1}}), "`cuda:0` lacks `peak`"),
        (epoch(1, usage={"\x1b[2J": {"live": 1}}), "`\\x1b[2J` lacks `peak`"),
        (epoch(1, [LEAK | {"bytes": 1e999}]), "`findings` lacks `bytes`"),
        (epoch(1, [LEAK | {"bytes": 10**400}]), "`bytes` has a value of the wrong kind"),
        (epoch(1, format=2), "it has format 2; upgrade caulk"),
        ("[1, 2]", "it is not a JSON object"),
        ("\0" * 4096, "it is not a JSON object"),
        ("{}", "it has no `kind`"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_a_damaged_record_is_named_and_the_rest_is_read(report, tmp_path, line, reason):
    save(tmp_path / "a.jsonl", epoch(0, [LEAK]), line)
    output = report()
    assert f"a.jsonl:2: skipped, as {reason}" in output.err
    assert "model.trail" in output.out


def test_a_newer_format_is_refused_and_no_older_run_is_read_in_its_place(report, tmp_path):
    save(tmp_path / "old.jsonl", epoch(0, run="old", time=1000.0))
    save(tmp_path / "new.jsonl", epoch(0, run="new", time=2000.0, format=2, rank=[0, 1]))
    assert "new.jsonl: it has format 2; upgrade caulk" in report("--fail-on-leak", status=1).err
    assert report("--run", "old").out.startswith("Run old:")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (epoch(0).encode("utf-16"), "it is UTF-16, not UTF-8"),
        (gzip.compress(epoch(0).encode()), "it is compressed"),
        (b'{"loss": 0.5}\n', "its first record lacks `format` or `run`"),
        (b"cos\nmkdir\n(S'ran'\ntR.", "it is not a JSON object"),
    ],
    ids=["empty", "UTF-16", "gzip", "another program's", "a pickle with code"],
)
def test_a_file_of_another_kind_is_refused_by_name(report, tmp_path, monkeypatch, content, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_bytes(content)
    assert f"a: skipped, as {reason}" in report(path="a", status=1).err
    assert os.listdir(tmp_path) == ["a"]


def test_a_path_with_no_report_is_named(report, tmp_path):
    os.mkfifo(tmp_path / "pipe.jsonl")
    assert "nowhere: no such file or folder" in report(path=tmp_path / "nowhere", status=1).err
    assert "no caulk report here; run the job with CAULK=1" in report(status=1).err
    assert "not a file or a folder" in report(path=tmp_path / "pipe.jsonl", status=1).err


def test_oversized_and_deeply_nested_files_are_refused_within_a_cap_on_memory(run_command, tmp_path):
    def with_findings(text):
        return epoch(1, ["HERE"]).replace('"HERE"', text)

    heavy = {"at": "", "usage": {"host": {"live": 0, "peak": 0, "stacks": [{}] * 100_000}}}
    files = {
        "nested": (
            [with_findings("[" * 100_000 + "]" * 100_000)],
            ":2: skipped, as it is nested more deeply",
        ),
        "long": ([with_findings(f'"{"x" * 9 * MIB}"')], ":2: skipped, as it has over 8.00 MiB in a line"),
        "dense": ([with_findings("{}," * 2 * MIB + "{}")], ":2: skipped, as it has more values in a line"),
        "junk": (["junk"] * 50_000, ":10002: stopped reading, as too much of the file is damaged"),
        "heavy": (
            [epoch(1, profile=heavy)] * 60,
            "skipped with all before it, as the file's records are too",
        ),
        "endless": ([], ":2: skipped, as it has over 8.00 MiB in a line"),
    }
    for rank, (name, (lines, _)) in enumerate(files.items()):
        save(tmp_path / f"{name}.jsonl", epoch(0, [LEAK], rank=rank), *lines)
    (tmp_path / "zeros.jsonl").touch()
    for name in ("endless", "zeros"):
        os.truncate(tmp_path / f"{name}.jsonl", 2**36)  # A hole, which takes no room on the disk.

    # The limit ends a runaway, and is loose because each thread reserves an arena.
    script = """if True:
        import resource, sys
        from caulk._cli import main
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        main(sys.argv[1:])
        print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
    """
    job = run_command(sys.executable, "-c", script, "report", tmp_path, caulk=None, timeout=120)
    said = job.stderr.splitlines()
    for name, (_, reason) in files.items():
        assert any(f"{name}.jsonl" in line and reason in line for line in said), job.stderr
    assert "zeros.jsonl: skipped, as it has over 8.00 MiB in a line" in job.stderr
    assert "model.trail" in job.stdout
    assert job.result() * 1024 < 300 * MIB
