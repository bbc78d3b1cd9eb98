"""The pages in Debian's Chromium, on a desktop, on a phone and on paper."""

import shutil
import subprocess

import pytest

from factual_dpo.report.build import build_report
from tests import tiny
from tests.synthetic_sweep import plan, write_study
from tests.test_check import run_check, served

pytestmark = pytest.mark.browser
A4_TEXT_WIDTH = round((210 - 2 * 15) / 25.4 * 96)
MODELS = ("Qwen2.5-14B-Instruct", "Qwen3-8B", "Meta-Llama-3-8B-Instruct")
# Whatever reaches past the page, or holds more than it shows.
CLIPPED = """() => [...document.querySelectorAll("body *")].filter(element => {
    const box = element.getBoundingClientRect();
    const overflows = element.clientWidth > 0 && element.scrollWidth > element.clientWidth + 1;
    return box.width > 0 && (overflows || box.left < 0 || box.right > document.documentElement.clientWidth + 0.5);
}).map(element => element.outerHTML.slice(0, 120))"""
# A number that wraps inside itself fits, and cannot be read.
BROKEN_NUMBERS = """() => [...document.querySelectorAll(".numbers td")].filter(cell => {
    const range = new Range();
    range.setStart(cell.firstChild, 0);
    range.setEnd(cell.firstChild, cell.firstChild.data.split(" ")[0].length);
    return range.getClientRects().length > 1;
}).map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "install Debian's chromium and poppler-utils"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    runs = plan(MODELS, lambdas=(0, 20, 100), seeds=(1, 2, 3), variants={"beta-0.3.learning_rate-5e-05": [None, 100]})
    report = build_report(write_study(tmp_path_factory.mktemp("study"), runs).path)
    rows = served(12)
    rows[2]["response"] = "See https://example.com/1234" + "a" * 300
    rows[4] |= {"response": "BROKEN", "Ticket No": "b" * 300}
    folder = tmp_path_factory.mktemp("check")
    _, out = run_check(tiny.write_jsonl(folder / "logs.jsonl", rows * 2), "--by=Ticket No", f"--cache_dir={folder}")
    return {"report": report, "check": out / "index.html"}


def opened(browser, file, width, media="screen"):
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    page.emulate_media(media=media)
    page.goto(file.as_uri())
    return page


@pytest.mark.parametrize("name", ["report", "check"])
@pytest.mark.parametrize(
    ("width", "media"), [(1280, "screen"), (760, "screen"), (390, "screen"), (A4_TEXT_WIDTH, "print")]
)
def test_nothing_is_clipped(browser, pages, name, width, media):
    page = opened(browser, pages[name], width, media)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate(CLIPPED) == [] and page.evaluate(BROKEN_NUMBERS) == []
    page.evaluate("document.querySelector('table').style.minWidth = '2000px'")
    assert page.evaluate(CLIPPED)


@pytest.mark.parametrize("name", ["report", "check"])
def test_a_command_is_copied_as_one_line(browser, pages, name):
    page = opened(browser, pages[name], 390)
    copied = page.evaluate("getSelection().selectAllChildren(document.querySelector('pre')), String(getSelection())")
    assert copied == page.locator("pre").text_content() and " --output_dir" in copied and "\n" not in copied


def test_all_models_decisions_and_the_command_share_one_screen(browser, pages):
    page = opened(browser, pages["report"], 1280)
    box = page.locator("#decision").bounding_box()
    assert page.locator("#decision article").count() == 3 and box["y"] + box["height"] <= 800
    assert "factual-dpo export" in page.locator("#decision pre").inner_text()


@pytest.mark.parametrize("name", ["report", "check"])
def test_printing_includes_the_closed_sections(browser, pages, tmp_path, name):
    page = opened(browser, pages[name], 1280)
    hidden = page.locator("details:not([open]) :is(td, .text)").all_text_contents()
    page.emulate_media(media="print")
    page.pdf(path=tmp_path / "page.pdf", format="A4")
    printed = subprocess.run(
        ["pdftotext", "-raw", tmp_path / "page.pdf", "-"], capture_output=True, text=True, check=True
    )
    words = set(printed.stdout.split())
    assert len(hidden) > 10 and {text.split()[0] for text in hidden} <= words
