"""Opens a comparison's page in Chromium, and makes small comparisons for it."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from support import skip_outside_ci

from tierroute import Attempt, Case, Unscored

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]
HOSTILE = "</title></pre></svg>\"'><script>window.ran=1</script><img src=x.png onerror=window.ran=1>{{7*7}}"
STICKING_OUT = """() => [...document.querySelectorAll('body *')]
    .filter(e => { const box = e.getBoundingClientRect(); return box.right > innerWidth + 0.5 || box.left < -0.5 })
    .map(e => e.outerHTML.slice(0, 80))"""
FOLLOW_EACH = """async links => {
    const followed = [], rows = document.getElementById('rows');
    for (const link of links) {
        await new Promise(done => {
            new MutationObserver(() => rows.ariaBusy == 'false' && done()).observe(rows, {attributes: true});
            link.click();
        });
        const listed = parseInt(document.getElementById('status').textContent);
        followed.push({to: link.hash, count: parseInt(link.textContent), listed});
    }
    return followed;
}"""


def numbered(count, labels=2):
    return [Case(f"c{n}", str(n), {"label": f"label_{n % labels}"}) for n in range(count)]


def design(wrong_every=None, labels=2, **extra):
    def answer(text):
        slips = bool(wrong_every) and int(text) % wrong_every == 0
        return Attempt({"label": f"label_{(int(text) + slips) % labels}"}, **extra)

    return answer


def outage(text):
    raise Unscored("the service is down")


def settled(page):
    """Waits until the list shows what the address asks for."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    page.wait_for_selector("#rows[aria-busy=false]", state="attached")
    return page


def assert_counts_lead_to_their_cases(page, links="a[href^='#cases?']:not(#list *)", *, at_least):
    followed = page.locator(links).evaluate_all(FOLLOW_EACH)
    assert len(followed) >= at_least
    assert [each for each in followed if each["count"] != each["listed"]] == []


def fits(page):
    width = page.viewport_size["width"]
    return page.evaluate(STICKING_OUT) == [] and page.evaluate("document.documentElement.scrollWidth") <= width


# Playwright keeps an event loop running in this thread, so its fixture must end with the module.
@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        skip_outside_ci("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE, timeout=120_000)


@pytest.fixture
def show(browser, tmp_path):
    """Open a comparison, on a phone by default. No page may make a request, log an error or stick out."""
    contexts, file, requests, errors = [], tmp_path / "report.html", set(), []

    def open_page(comparison, fragment="", width=390, **options):
        file.write_text(comparison.html(), encoding="utf-8")
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, **options))
        page, logged = contexts[-1].new_page(), []
        page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
        page.on("console", lambda message: logged.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(file.as_uri() + fragment)
        if options.get("java_script_enabled", True):
            settled(page)
        page.evaluate("document.querySelectorAll('details:not(#rows *)').forEach(e => e.open = true)")
        assert (logged, page.evaluate(STICKING_OUT), fits(page)) == ([], [], True)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert (requests, errors) == ({file.as_uri()}, [])
