"""caulk in a real Jupyter kernel, and its report in a real browser."""

import sys

import pytest
from playwright.sync_api import sync_playwright

pytestmark = pytest.mark.any_torch

CLIENT = """
import json, sys
from jupyter_client import KernelManager

manager = KernelManager(transport="ipc", ip="kernel")
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready(timeout=300)
outputs = []
for cell in sys.argv[1:]:
    shown = {"stderr": ""}

    def hear(message):
        content = message["content"]
        shown.update(content.get("data", {}))
        shown["stderr"] += content["text"] if content.get("name") == "stderr" else ""

    reply = client.execute_interactive(cell, output_hook=hear)["content"]
    assert reply["status"] == "ok", reply
    outputs.append(shown)
manager.shutdown_kernel(now=True)
print(json.dumps(outputs))
"""
LINE = """history.append(torch.ones(2**18))  # </iframe>"<b>&amp;"""
CELLS = {
    "before": "import caulk\ncaulk.report()",
    "start": "import torch\ncaulk.install()\nhistory = []",
    "training": f"for epoch in range(5):\n    {LINE}\n    caulk.epoch()",
    "report": "caulk.report()",
    "folder": "caulk.report('caulk-reports')",
}


@pytest.fixture(scope="module")
def shown(run_command, tmp_path_factory):
    home = tmp_path_factory.mktemp("jupyter")
    env = {"IPYTHONDIR": home, "JUPYTER_DATA_DIR": home}
    job = run_command(sys.executable, "-c", CLIENT, *CELLS.values(), caulk=None, env=env)
    return dict(zip(CELLS, job.result(), strict=True))


def test_epochs_and_findings_appear_in_the_cell_that_trains(shown):
    printed = shown["training"]["stderr"]
    assert printed.count("caulk: epoch") == 5
    assert all(words in printed for words in ("LEAK  ", "history[*]", LINE))
    assert "\x1b" not in printed


def test_the_report_has_a_plain_form_and_says_when_there_is_none(shown):
    assert "text/html" not in shown["before"]
    assert "no report yet" in shown["before"]["text/plain"]
    assert all("history[*]" in shown[cell]["text/plain"] for cell in ("report", "folder"))


def test_the_page_renders_inline_and_leaves_the_notebook_alone(shown, program):
    executable = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable, args=["--disable-quic"]).new_page(
            offline=True
        )
        page.set_default_timeout(120_000)
        page.set_content(shown["report"]["text/html"])
        frame = page.frame_locator("iframe")
        assert frame.locator("h1").inner_text() == "1 leak"
        assert frame.locator("article .before").text_content() == LINE
        frame.locator("#flame button").first.wait_for()  # The script has run.
        assert page.locator("body > *").count() == 1
