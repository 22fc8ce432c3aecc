"""A damaged report is read and exported, or refused with a reason."""

import gzip
import json
import pickle
from collections import Counter

import pytest
from reports import damage
from reports.samples import HOSTILE

from caulk._cli import main

pytestmark = pytest.mark.any_torch


def check(folder, capsys, as_json):
    page, snapshot, profile = exports = [folder / name for name in ("page", "snapshot", "profile")]
    words = ["--html", page, "--snapshot", snapshot, "--pprof", profile, *["--json"] * as_json]
    status = main(["report", str(folder), *map(str, words)])
    out, err = capsys.readouterr()
    assert (out + err).replace("\n", "").isprintable()
    assert all(line.startswith("caulk report: ") for line in err.splitlines())
    if status:
        assert (status, out, bool(err)) == (1, "", True)
        return "refused"
    if as_json:
        json.loads(out, parse_constant=pytest.fail)
    markup = page.read_text(encoding="utf-8")
    assert (markup.count("</script"), markup.count("<img")) == (4, 0)
    assert all(segment["total_size"] > 0 for segment in pickle.loads(snapshot.read_bytes())["segments"])
    assert HOSTILE.encode() not in gzip.decompress(profile.read_bytes())
    for each in exports:
        each.unlink()
    return "read, with lines skipped" if "skipped" in err else "read"


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 30_000), marks=pytest.mark.soak)], ids=["quick", "long"]
)
def test_a_damaged_report_is_read_or_refused(tmp_path, capsys, seeds):
    outcomes = Counter()
    for seed in seeds:
        damage.write_run(tmp_path, seed)
        try:
            outcomes[check(tmp_path, capsys, as_json=seed % 3 == 0)] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed} fails; its files are in {tmp_path}") from error
    print(f"{len(seeds):,} damaged reports: {dict(outcomes)}")
    # A fuzzer whose inputs were all refused, or all sound, would prove nothing.
    assert len(outcomes) == 3
    assert outcomes["refused"] < len(seeds) / 2
