"""The page in headless Chromium and Firefox, with no network."""

import itertools
import json
import os

import pytest
from playwright.sync_api import sync_playwright
from reports import damage
from reports.samples import HOSTILE, HOSTILE_AS_TEXT, LEAK, MIB, STORED, epoch, record, save, save_rank

from caulk._cli import main
from caulk._report.model.units import size

pytestmark = pytest.mark.any_torch

# A process of this host that cannot be running, as no pid is so high.
GONE = {"host": os.uname().nodename, "pid": 2**23}
# How many pixels of a canvas have the colour of the first line that a finding blames.
RED_PIXELS = """canvas => {
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const pixels = copy.getImageData(0, 0, canvas.width, canvas.height).data;
    return new Uint32Array(pixels.buffer).filter(pixel => pixel === 0xff3d45d6).length;
}"""
# The keys of the menus, and the titles of the charts.
STATE = """() => [
    [...document.querySelectorAll("select")].map(each => each.value),
    document.querySelector("#libraries").checked,
    [...document.querySelectorAll("#charts h2, #measured, #flame .caller")].map(each => each.textContent),
]"""


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.soak)])
def browser(request, program):
    with sync_playwright() as playwright:
        if request.param == "firefox":
            # With no cache of whole pages, as Playwright starts Chromium, Back has to restore the choices.
            yield playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=program("firefox", "firefox-esr"),
                firefox_user_prefs={"browser.sessionhistory.max_total_viewers": 0},
            )
        else:
            executable = program("chromium", "chromium-browser", "google-chrome")
            yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic"])


@pytest.fixture(scope="module")
def tab(browser):
    """One for all tests, as opening another takes longer than most of them."""
    page, complaints = browser.new_page(offline=True, has_touch=True), []
    page.set_default_timeout(60_000)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: request.url.endswith(".html") or complaints.append(request.url))
    return page, complaints


@pytest.fixture
def open_page(tab, report, tmp_path):
    """Any error, request or breach of the page's policy fails the test."""
    (page, complaints), numbers = tab, itertools.count()
    complaints.clear()

    def show(path=tmp_path, width=1280):
        file = tmp_path / f"report-{next(numbers)}.html"
        page.set_viewport_size({"width": width, "height": 800})
        report("--html", file, path=path)
        page.goto(file.as_uri())
        return page

    yield show
    assert complaints == []


def points(page, figure):
    """By label, the places and values of each line or band."""
    read = "canvas => Chart.getChart(canvas).data.datasets.map(s => [s.label, s.data.map(p => [p.x, p.y])])"
    return {label: dict(pairs) for label, pairs in page.eval_on_selector(f"{figure} canvas", read)}


def first_lines(folder, name, count):
    """What a stored job would have left, had it been killed sooner."""
    (file,) = (STORED / name).glob("*.jsonl")
    lines = file.read_text().splitlines()[:count]
    save(folder / file.name, *(json.dumps(json.loads(line) | GONE) for line in lines))


def plotted(page, figure):
    """By label, the values of each line or band."""
    read = "canvas => Chart.getChart(canvas).data.datasets.map(s => [s.label, s.data.map(p => p?.y ?? p)])"
    return page.eval_on_selector(f"{figure} canvas", read)


def test_findings_come_first_with_their_source_lines(open_page, two_ranks):
    page = open_page(two_ranks.directory)
    assert (page.title(), page.inner_text("h1")) == ("caulk: 2 leaks", "2 leaks")
    assert "Rank 1 differs" in page.inner_text("header")
    cards = page.locator("article")
    assert cards.locator(".holder").all_inner_texts() == ["samples['<b>größe</b>'][*]", "history[*]"]
    line = f'history.append(torch.ones(2**18, device="cuda"))  # {HOSTILE_AS_TEXT}'
    assert cards.last.locator(".before").text_content() == line
    assert cards.last.bounding_box()["y"] < page.locator("#charts").bounding_box()["y"]
    assert page.locator("img, u, article b").count() == 0


def test_the_charts_have_the_figures_of_the_chosen_rank(open_page, two_ranks):
    page = open_page(two_ranks.directory)
    assert page.locator("#rank option:checked").inner_text() == "rank 1 (differs)"
    for rank in (1, 0):
        page.select_option("#rank", index=rank)
        records = [each for each in two_ranks.records("epoch") if each["rank"] == rank]
        usages = [each["usage"][f"cuda:{rank}"] for each in records]
        live, peak, reserved = ([usage[name] for usage in usages] for name in ("live", "peak", "reserved"))
        assert dict(plotted(page, "#reserved")) == {"live": live, "peak": peak, "reserved": reserved}
        for moment, totals in (("peak", peak), ("live", live)):
            page.select_option("#moment", moment)
            bands = dict(plotted(page, "#sites"))
            assert [sum(column) for column in zip(*bands.values(), strict=True)] == totals
        assert bands["<u>träin.py:7"] == [2 * MIB * number for number in range(1, 7)]
        assert ("<u>träin.py:23" in bands) == (rank == 1)
        assert page.eval_on_selector("#sites canvas", RED_PIXELS) > 5000


def test_the_flame_graph_is_to_scale_and_zooms(open_page, two_ranks):
    page = open_page(two_ranks.directory)
    peak = max(each["usage"]["cuda:1"]["peak"] for each in two_ranks.records("epoch") if each["rank"] == 1)
    whole = page.locator("#flame").bounding_box()["width"]
    leak = page.locator("#flame .blamed", has_text="samples[")
    # The peak is in the last step, before its append.
    assert leak.bounding_box()["width"] == pytest.approx(whole * 22 * MIB / peak, abs=1)
    leak.hover()
    assert "22.0 MiB in 11 blocks" in page.inner_text("#detail")
    leak.click()
    assert leak.bounding_box()["width"] == whole
    page.locator("#flame button").first.click()
    calls = page.locator("#flame button").count()
    page.check("#libraries")
    assert page.locator("#flame button").count() > calls


def test_every_name_stays_text(open_page, tmp_path):
    site = {"file": HOSTILE, "line": 1, "function": HOSTILE, "bytes": MIB, "source": HOSTILE, "note": HOSTILE}
    fix = {"file": HOSTILE, "line": 1, "advice": HOSTILE, "source": HOSTILE, "suggestion": HOSTILE}
    words = {name: HOSTILE for name in ("memory", "holder", "via", "summary")}
    finding = LEAK | words | {"sites": [site], "fix": fix, "notes": [HOSTILE]}
    usage = {HOSTILE: {"live": MIB, "peak": MIB, "live_sites": [site], "peak_sites": [site]}}
    tensors = {"dtype": HOSTILE, "bytes": MIB, "role": HOSTILE, "path": HOSTILE}
    anatomy = {
        "roles": {HOSTILE: MIB},
        "modules": [{"path": HOSTILE, "class": HOSTILE, "bytes": MIB, "mostly": [HOSTILE], "at": site}],
        "tensors": [tensors],
        "refused": tensors,
        "logits": tensors,
        "advice": [{"kind": HOSTILE, "saves": MIB, "text": HOSTILE}],
    }
    failing = {"live": MIB, "peak": MIB, "anatomy": anatomy}
    stamp = {"run": HOSTILE, "host": HOSTILE, "mode": HOSTILE}
    save(
        tmp_path / "a.jsonl",
        epoch(0, [finding | {"id": "gone"}], usage=usage, **stamp),
        epoch(1, [finding], usage=usage),
        record("warning", resource=HOSTILE, used=1, limit=1, message=HOSTILE, sites=[site]),
        record("oom", text=HOSTILE, memory=HOSTILE[:40], requested=1, usage={HOSTILE: failing}, sites=[site]),
        record("exit", exception=HOSTILE, usage={HOSTILE: failing | {"peak": 2 * MIB}}),
    )
    page = open_page()
    page.locator("#flame button").last.hover()
    page.click("#values summary")
    for part in ("header", "dl", "pre", ".anatomy", "#anatomies", "#legend", "#flame", "#detail"):
        assert HOSTILE_AS_TEXT in page.locator(part).first.text_content()
    assert HOSTILE_AS_TEXT in page.text_content(".findings > details")
    assert "<img src=x" in page.text_content("#values")
    assert page.locator("img").count() == 0
    assert page.title().startswith("caulk:")
    assert page.text_content("main").replace("\n", "").isprintable()


def test_a_click_on_a_bar_picks_its_rank_among_many(open_page, tmp_path):
    for rank in range(100):
        save_rank(tmp_path, rank, slices=200 if rank == 70 else 64)
    page = open_page()
    assert page.input_value("#rank") == "70"
    where = "canvas => Chart.getChart(canvas).getDatasetMeta(0).data[31].getCenterPoint()"
    page.click("#ranks canvas", position=page.eval_on_selector("#ranks canvas", where))
    page.locator("#notes", has_text="--rank 31").wait_for()
    assert "at the peak of 84.0 MiB" in page.inner_text("#peak h2")


def test_a_kill_and_what_was_rising_come_before_any_verdict(open_page, tmp_path):
    first_lines(tmp_path, "killed", 3)
    page = open_page()
    assert page.inner_text("h1") == "Killed, CPU tensors rising"
    assert "killed after 3 epochs" in page.inner_text("header")
    assert "CPU tensors +24.0 MiB from epoch 0 to epoch 2" in page.locator("article").first.inner_text()


def test_an_error_that_the_release_recorded_has_its_request_and_its_leak_once(open_page):
    page = open_page(STORED / "out_of_memory")
    assert page.inner_text("h1") == "Out of memory, 1 leak"
    error, leak = page.locator("article").all_text_contents()
    assert "Requested4.00 MiB" in error
    assert "253 MiB was live, and 256 MiB reserved" in error
    assert "Largest now:" in error
    assert [each.count("deque(maxlen=...)") for each in (error, leak)] == [0, 1]


def test_the_failing_step_ends_the_charts_and_is_the_flame_graph(open_page, long_batch):
    error = long_batch.records("oom")[0]
    live = error["usage"]["cuda:0"]["live"]
    page = open_page(long_batch.directory)
    assert page.inner_text("h1") == "Out of memory"
    assert size(error["requested"]) in page.inner_text("article dl")
    levels = points(page, "#reserved")["live"]
    assert (list(levels), levels[4]) == ([0, 1, 2, 3, 4], live)
    assert live > 5 * levels[3]
    assert sum(band[4] for band in points(page, "#sites").values()) == live
    assert page.inner_text("#measured") == "Live at the error"
    assert page.inner_text("#peak h2") == f"GPU at the error, with {size(live)} live"
    assert page.locator("#flame .user", has_text="nn.functional.gelu").count() == 1


def test_an_error_that_the_job_survived_lies_between_its_epochs(open_page, tmp_path):
    site = {"file": "/home/me/train.py", "line": 9, "function": "probe", "bytes": 200 * MIB}
    usage = {"cuda:0": {"live": 220 * MIB, "peak": 220 * MIB}}
    error = record("oom", memory="cuda:0", requested=MIB, usage=usage, sites=[site])
    save(tmp_path / "a.jsonl", epoch(0), epoch(1), error, epoch(2), epoch(3), record("exit"))
    page = open_page()
    assert points(page, "#reserved")["live"] == dict.fromkeys(range(4), 20 * MIB) | {1.5: 220 * MIB}
    assert points(page, "#sites")["train.py:9"][1.5] == 200 * MIB


def test_the_memory_and_the_zoom_stay_when_the_rank_changes(open_page, two_ranks):
    page = open_page(two_ranks.directory)
    page.locator("#flame button", has_text="history.append(").click()
    zoom = page.locator("#flame .caller").all_inner_texts()[1:]
    for rank, name in enumerate(["GPU", "GPU 1"]):
        page.select_option("#rank", index=rank)
        assert page.inner_text("#memory option:checked") == name
        assert page.locator("#flame .caller").all_inner_texts()[1:] == zoom != []
        for figure in ("#sites", "#reserved", "#ram", "#peak"):
            assert f" on rank {rank}" in page.inner_text(f"{figure} h2")
    page.check("#libraries")
    assert "history.append(" in page.inner_text("#flame > div > button")
    page.keyboard.press("Escape")
    assert page.inner_text("#flame > div > button").startswith("all")


def test_a_memory_that_one_rank_lacks_is_still_chosen_on_the_next(open_page, tmp_path):
    figures = {"live": MIB, "peak": MIB}
    for rank, memories in enumerate([["cuda:0", "host"], ["cuda:1", "host"], ["cuda:2"]]):
        line = epoch(0, usage=dict.fromkeys(memories, figures), rank=rank, pid=rank + 1)
        save(tmp_path / f"{rank}.jsonl", line)
    page, titles = open_page(), []
    page.select_option("#rank", index=0)
    page.select_option("#memory", label="CPU tensors")
    assert plotted(page, "#ranks")[0][1] == [MIB, MIB, None]
    for rank in (1, 2, 0):
        page.select_option("#rank", index=rank)
        titles.append(page.inner_text("#sites h2").partition(",")[0])
    assert titles == ["CPU tensors on rank 1", "GPU 2 on rank 2", "CPU tensors on rank 0"]


def test_menus_and_charts_agree_after_back_and_reload(open_page, two_ranks, tmp_path):
    page = open_page(two_ranks.directory)
    first = page.evaluate(STATE)
    page.select_option("#rank", index=0)
    page.select_option("#moment", "peak")
    page.check("#libraries")
    page.locator("#flame button", has_text="history.append(").click()
    chosen = page.evaluate(STATE)
    assert all(before != after for before, after in zip(first, chosen, strict=True))
    (elsewhere := tmp_path / "elsewhere.html").write_text("<!doctype html><meta charset=utf-8>")
    page.goto(elsewhere.as_uri())
    page.go_back()
    assert page.evaluate(STATE) == chosen
    page.reload()
    assert page.evaluate(STATE) == chosen


def test_the_keyboard_reaches_every_value(open_page):
    page = open_page(STORED / "killed")
    page.focus("#moment")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    row = page.locator("#values tbody tr", has_text="epoch 6").locator("th, td")
    row.first.wait_for()
    cells = dict(zip(page.locator("#values thead th").all_inner_texts(), row.all_inner_texts(), strict=True))
    assert (cells["live"], cells["peak"]) == ("56.0 MiB", "76.0 MiB")
    assert sorted(words for title, words in cells.items() if ".py:" in title) == ["", "56.0 MiB"]
    page.keyboard.press("Tab")
    assert page.locator("#values :focus table").count() == 1  # The arrow keys now scroll it.


def test_on_a_phone_nothing_moves_under_a_finger(open_page, two_ranks, browser):
    page = open_page(two_ranks.directory, width=390)
    # Playwright cannot touch a released Firefox.
    tap = page.touchscreen.tap if browser.browser_type.name == "chromium" else page.mouse.click
    page.evaluate("scrollTo(0, 1e6)")
    whole = page.locator("#flame button").first
    box = whole.bounding_box()
    for words in ("history.append(", "samples["):
        call = page.locator("#flame button", has_text=words).bounding_box()
        tap(call["x"] + call["width"] / 2, call["y"] + call["height"] / 2)
        assert page.locator("#flame .caller").count() > 0
        assert whole.bounding_box() == box
        tap(box["x"] + 20, box["y"] + box["height"] / 2)
        assert (page.locator("#flame .caller").count(), whole.bounding_box()) == (0, box)


def test_what_a_c_program_does_not_record_is_left_out(open_page):
    page = open_page(STORED / "c_program")
    page.select_option("#rank", index=0)
    lines = points(page, "#sites")
    assert list(lines.pop("all lines")) == list(range(7))
    assert [list(each) for each in lines.values()] == [[3, 4], [3, 4]]  # While findings named them.
    assert page.is_hidden("#ram")
    page.select_option("#rank", index=1)
    assert list(points(page, "#reserved")) == ["live", "peak"]
    assert page.is_hidden("#peak")


@pytest.mark.parametrize(("dropped", "error"), [((), 0), ((5, 6, 9, 10, 13), 0), ((3, 4, 7, 8), 0.1)])
def test_a_steady_leak_is_a_straight_line_although_windows_lengthen(open_page, tmp_path, dropped, error):
    (file,) = (STORED / "windows").glob("*.jsonl")
    save(tmp_path / "a.jsonl", *(e for i, e in enumerate(file.read_text().splitlines()) if i not in dropped))
    page = open_page()
    live = points(page, "#reserved")["live"]
    slopes = [(live[b] - live[a]) / (b - a) for a, b in itertools.pairwise(live)]
    assert slopes == pytest.approx([2**17] * (15 - len(dropped)), rel=error)
    assert page.inner_text("#sites h2") == "CPU tensors, by step and line"


def test_every_memory_on_offer_has_a_chart(open_page, tmp_path):
    tiny = {"live": 0, "peak": 2496}
    usage = {"cuda:0": {"live": MIB, "peak": MIB}, "host": {"live": 16, "peak": 16032}, "python": tiny}
    memories = ("graph", "python", "unexplained")
    leaks = [[LEAK | {"memory": each, "bytes": number * MIB} for each in memories] for number in range(6)]
    save(tmp_path / "a.jsonl", *(epoch(n, leaks[n] if n > 2 else (), usage=usage) for n in range(6)))
    page = open_page()
    names = ["graph nodes", "Python objects", "unexplained RAM"]
    assert page.locator("#memory option").all_inner_texts() == ["GPU", *names]
    for name in names:
        page.select_option("#memory", label=name)
        assert points(page, "#sites") == {"held by findings": {n: n * MIB for n in (3, 4, 5)}}
        assert page.is_visible("#sites canvas")


def test_the_legend_says_what_its_sizes_are_and_shows_the_end_of_a_long_path(open_page, tmp_path):
    file = "/lib/site-packages/" + "deep/" * 30 + "layers.py"
    sites = [{"file": file, "line": 88, "function": "forward", "bytes": MIB}]
    usage = {"host": {"live": MIB, "peak": MIB, "live_sites": sites, "peak_sites": sites}}
    save(tmp_path / "a.jsonl", epoch(0, usage=usage), epoch(1, usage=usage))
    page = open_page(width=390)
    assert page.inner_text("#measured") == "Live at the end of epoch 1"
    place, amount = (page.get_by_text(words, exact=True) for words in ("layers.py:88", "1.00 MiB"))
    assert 0 < place.bounding_box()["x"] < amount.bounding_box()["x"] - place.bounding_box()["width"] < 390
    assert page.locator("#flame button").last.inner_text().startswith("layers.py:88")
    page.select_option("#moment", "peak")
    assert page.inner_text("#measured") == "At the peak of epoch 1"


def test_every_stored_report_is_drawn_and_fits_a_phone(open_page):
    for folder in (each for each in STORED.iterdir() if each.is_dir()):
        page = open_page(folder, width=390)
        assert any(sum(values) for _, values in plotted(page, "#sites")), folder
        assert page.locator("#flame button").count() > 1, folder
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, folder


@pytest.mark.soak
def test_the_pages_of_damaged_reports_are_drawn_without_errors(tab, tmp_path, capsys):
    (page, errors), drawn = tab, 0
    for seed in range(150):
        file = tmp_path / f"{seed}.html"
        damage.write_run(tmp_path, seed)
        if main(["report", str(tmp_path), "--html", str(file)]) == 0:
            page.goto(file.as_uri())
            assert (errors, page.locator("#charts").is_visible()) == ([], True), f"seed {seed}"
            drawn += 1
    capsys.readouterr()
    print(f"{drawn} pages of damaged reports")
    assert drawn > 75


def test_showing_a_report_in_a_job_imports_nothing_that_torch_has_not(run_job):
    """Any other module could be one of the job's own files."""
    job = run_job(
        """
        import json, sys, torch, caulk
        before = set(sys.modules)
        kept = torch.ones(1000)
        caulk.epoch()
        assert "iframe" in caulk.report()._repr_html_() and repr(caulk.report())
        print(json.dumps(sorted({name.partition(".")[0] for name in sys.modules.keys() - before} - before)))
        """
    )
    assert job.result() == []
