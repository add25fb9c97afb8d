import shutil

import pytest

from tilewright.records import report
from tilewright.records.reports.html.analysis import influences

HOSTILE = '</td><script>document.title = "run"</script><img src=x onerror="document.title = 1"> {{ 7 * 7 }} $\\x$'


def test_the_knob_that_sets_the_time_comes_first(record):
    trials = [
        record(knobs={"noise": n % 3, "cause": n % 2, "fixed": 1}, seconds=1e-3 * (1 + n % 2) + 1e-6 * n)
        for n in range(24)
    ]
    cause, noise = influences(trials)
    assert (cause.knob, noise.knob) == ("cause", "noise")
    assert noise.share < 0.01 < 0.99 < cause.share
    assert [(value, count, round(slowdown)) for value, count, slowdown in cause.values] == [(0, 12, 1), (1, 12, 2)]


def test_a_report_of_nothing_says_so(cli, save, search, tmp_path):
    page = tmp_path / "report.html"
    assert cli("records", "report", "--db", save("t.db", search()), "--threads", 9, "--output", page)[0] == 0
    assert "No record matches" in page.read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
def test_the_page_works_offline_in_a_browser(save, search, record, tmp_path):
    from playwright.sync_api import sync_playwright

    broken = record(threads=1, name="broken", status="wrong", log=HOSTILE, hardware={"model": HOSTILE, "isa": "x"})
    records = [*search(20, name="slow"), broken, *search(0.09, name=HOSTILE, threads=16), *search(3, threads=4)]
    report(save("t.db", records), tmp_path / "report.html")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        page, requests, errors = browser.new_context(offline=True).new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto((tmp_path / "report.html").as_uri())

        def times():
            return page.locator("#overview tbody td:nth-child(5)").all_inner_texts()

        page.get_by_role("button", name="Time").click()
        assert times() == ["90 µs", "3 ms", "20 ms", "\u2013"]
        page.get_by_role("button", name="Time").click()
        assert times() == ["20 ms", "3 ms", "90 µs", "\u2013"]
        assert page.evaluate("[...document.images].map((image) => image.naturalWidth > 0)") == [True] * 3
        assert HOSTILE in page.locator("h2").all_inner_texts()
        assert "signal 11" in page.locator("#s1").inner_text()
        assert "No candidate worked" in page.locator("#s2").inner_text()
        assert page.title() == "Tilewright: t.db"
        assert ([url for url in requests if not url.startswith("data:")], errors) == ([page.url], [])
        browser.close()
