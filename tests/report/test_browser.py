"""The page in Chromium."""

import shutil

import pytest

from distgan.report.page import write_report
from tests.report.runs import make_run

HOSTILE = ["<img src=x onerror=alert(1)>", "</script><script>alert(2)</script>", '"><b>&amp;', "{{ 7 * 7 }}", "猫 قط"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, timeout=180_000)


@pytest.fixture
def visit(browser):
    """Opens a report; afterwards there must have been no error, dialog or request."""
    page, events = browser.new_context(offline=True).new_page(), []
    page.set_default_timeout(180_000)
    for kind in ("pageerror", "console"):
        page.on(kind, lambda event: events.append(event))
    page.on("dialog", lambda dialog: (events.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: request.is_navigation_request() or events.append(request))
    yield lambda report: page.goto(report.as_uri()) and page
    page.close()
    assert not events


def test_names_stay_text_and_the_controls_work(tmp_path, visit):
    first = make_run(tmp_path / "<i>a", names=HOSTILE, overrides=[f"data.path={HOSTILE[1]}"])
    page = visit(write_report([first, make_run(tmp_path / "b", seed=1)]))
    table = page.locator(".classes").first
    assert table.locator("td.name").all_inner_texts() == HOSTILE[::-1]
    assert page.inner_text("h1") == "<i>a, b" and HOSTILE[1] in page.inner_text("#summary")
    assert page.locator("i, b").count() == 0 and page.locator("script").count() == 1

    table.get_by_role("button", name="FID").click()
    assert table.locator("td.name").all_inner_texts() == HOSTILE
    table.locator("input").fill("猫")
    assert table.locator("td.name:visible").all_inner_texts() == HOSTILE[-1:]

    slider = page.locator(".slider").first
    assert slider.locator("img:visible").get_attribute("data-step") == "200"
    slider.locator("input").fill("1")
    assert slider.locator("img:visible").get_attribute("data-step") == slider.locator("output").inner_text() == "100"

    page.locator(".plot").first.hover()
    assert page.locator(".reading").first.inner_text() == "<i>a: 60 (step 100)\nb: 84.75 (step 100)"


def test_a_thousand_classes_and_a_million_steps(tmp_path, visit, monkeypatch):
    monkeypatch.setattr("distgan.report.page.CLASS_SAMPLE_SECONDS", 1e9)
    report = write_report([make_run(tmp_path / "a", 1_000_000, [f"class {index}" for index in range(1000)])])
    assert report.stat().st_size < 4e6
    page = visit(report)
    assert page.evaluate("[...document.querySelectorAll('.classes img')].filter(i => i.naturalWidth).length") == 1000
    assert "1,000,000 of 1,000,000" in page.inner_text("#summary")
    loss = page.get_by_label("Discriminator loss")
    assert loss.locator(".restart").count() == 1 and loss.locator("polyline").bounding_box()["width"] > 250
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
