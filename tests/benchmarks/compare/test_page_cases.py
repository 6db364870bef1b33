"""The page's list of cases, as a browser shows it, with designs that disagree and replies of real length."""

import json
from dataclasses import replace
from typing import Literal

import pytest
from comparison_page import HOSTILE, assert_counts_lead_to_their_cases, design, fits, numbered, outage, settled
from comparison_page import browser as browser
from comparison_page import show as show
from playwright.sync_api import expect
from pydantic import BaseModel

from tierroute import Attempt, Case, Loop, Router, compare, saved, tool
from tierroute.testing import Reply, Simulator, ToolUse

ACTIONS = ["refund", "replace", "escalate"]
STORY = "The left earbud crackles whenever I walk, and a reset has not helped.\n\n" * 100
REPLY = "Thank you for your patience while we looked into this order. " * 25
NOTES = "The parcel was scanned at the depot and left with a neighbour. " * 40


class Decision(BaseModel):
    action: Literal["refund", "replace", "escalate"]
    reply: str


@tool(writes=False)
def find_order(number: int, why: str) -> dict:
    """Look up an order."""
    return {"serial": 2**64 + number, "notes": f"{NOTES}Depot code D{number}X."}


def desk(model, wrong_every):
    def respond(request):
        number = int(json.dumps(request.messages[0]).partition("Order ")[2].partition(".")[0])
        if not request.tool_results:
            return Reply("I will look it up.", ToolUse("find_order", {"number": number, "why": REPLY}))
        action = ACTIONS[(number + (number % wrong_every == 0)) % 3]
        return Decision(action=action, reply=f"{REPLY}Signed by {model}.")

    step = Loop("resolve", model=model, prompt="Help.", tools=[find_order], output=Decision)
    return Router(step, client=Simulator(respond=respond).async_client())


def flaky(text):
    number = int(text.removeprefix("Order ").partition(".")[0])
    if number == 7:
        outage(text)
    if number == 11:
        raise ValueError("no such customer")
    return {"action": ACTIONS[(number + (number == 20)) % 3]}


@pytest.fixture(scope="module")
def support():
    """`careful` is wrong on every fifth case, and `cheap` on every second."""
    cases = [
        Case(f"c{n}", f"Order {n}. {STORY}Ticket T{n}Z.", {"action": ACTIONS[n % 3]}, must_pass=n in (3, 4))
        for n in range(60)
    ]
    return compare({"careful": desk("sonnet", 5), "cheap": desk("haiku", 2), "flaky": flaky}, cases)


MISTAKES = [n for n in range(60) if n % 5 == 0 or n % 2 == 0 or n in (7, 11)]


def listed(page):
    return [int(text[1:]) for text in settled(page).locator("#rows .case > summary > b").all_inner_texts()]


def opened(page):
    return settled(page).locator("#rows .case[open] > summary > b").all_inner_texts()


def row(page, case):
    return page.locator("#rows .case > summary", has=page.get_by_text(case, exact=True))


def search(page, phrase):
    with page.expect_navigation():
        page.fill("[name=q]", phrase)
    return listed(page)


def test_every_wrong_or_dropped_case_is_listed_page_by_page(show, support):
    page = show(support)
    assert "on 38 of 60 cases. Every design was wrong on 1, and they disagree on 36." in page.inner_text("#cases > p")
    first = listed(page)
    page.click("text=Next")
    assert (len(first), first + listed(page)) == (25, MISTAKES)
    assert page.inner_text("#status") == "38 cases. These are 26 to 38."


def test_the_filters_combine(show, support):
    page = show(support)
    for filters, wanted in [
        ({"kind": "Wrong in every design"}, [20]),
        ({"kind": "Left out: the API failed"}, [7]),
        ({"kind": "No answer: during execution"}, [11]),
        ({"kind": "Must pass, and did not"}, [4]),
        ({"design": "careful", "kind": "Missed escalation"}, [5, 20, 35, 50]),
        ({"kind": "Needless escalation"}, [10, 25, 40, 55]),
        ({"kind": "Wrong field: action", "route": "Models: haiku-5-5"}, []),
        ({"design": "Any design", "route": "Models: sonnet-5-5"}, list(range(0, 60, 5))),
    ]:
        for name, title in filters.items():
            settled(page).select_option(f"[name={name}]", label=title)
        assert listed(page) == wanted, filters
    page.reload()
    assert listed(page) == list(range(0, 60, 5))


def test_a_search_reaches_the_ends_of_messages_outputs_and_tool_results(show, support):
    page = show(support)
    assert search(page, "ticket  t58z") == [58]
    assert search(page, "Depot code D14X.") == [14]
    assert search(page, "no such customer") == [11]
    assert (search(page, "(.*"), page.inner_text("#status")) == (
        [],
        "No case matches. The search is within the chosen kind.",
    )
    assert search(page, "signed by haiku") == MISTAKES[:25]
    page.select_option("[name=design]", "careful")
    assert listed(page) == []


def test_a_search_finds_json_as_it_is_shown(show):
    job = json.dumps({"tenant": "Müller", "job": f'Fit a "washer"\nand a trap. {NOTES}'}, separators=(",", ":"))
    page = show(compare({"a": lambda text: job if text == "1" else "no"}, numbered(3)))
    for phrase in ("müller", 'a "washer" and', '"job": "Fit'):
        assert search(page, "no such text") == []
        assert search(page, phrase) == [1]


def test_every_count_and_matrix_cell_leads_to_that_many_cases(show, support):
    page = show(support)
    page.click("#confusion .other a >> nth=0")
    assert listed(page) == [5, 20, 35, 50]
    expect(page.locator("#status")).to_be_in_viewport()
    page.click("text=expected action: escalate, given action: refund")
    assert len(listed(page)) == 25
    assert_counts_lead_to_their_cases(page, at_least=50)


def test_a_row_has_what_was_expected_and_what_each_design_gave(show, support):
    page = show(support, width=1200)
    cells = [" ".join(text.split()) for text in row(page, "c2").locator(".given > span").all_inner_texts()]
    assert cells == [
        "Expected action escalate",
        "careful right action escalate",
        "cheap wrong action refund",
        "flaky right action escalate",
    ]
    assert "left out Left out: the API failed" in " ".join(row(page, "c7").inner_text().split())


@pytest.mark.parametrize("width", [390, 1200])
def test_an_opened_case_is_whole_with_the_wrong_field_marked(show, support, width):
    page = show(support, "#cases?case=c2", width=width)
    assert page.inner_text(".message") == support.labelled[2].text
    careful, cheap = page.locator(".design").all()[:2]
    assert careful.locator(".off").count() == 0
    assert " ".join(cheap.locator(".off").inner_text().split()) == "action ✗ wrong refund expected escalate"
    assert f"{REPLY}Signed by haiku." in cheap.locator(".fields").inner_text()
    assert "I will look it up." in cheap.inner_text()
    assert cheap.locator(".tool pre").all_inner_texts() == [
        json.dumps({"number": 2, "why": REPLY}, indent=2),
        json.dumps({"serial": 2**64 + 2, "notes": f"{NOTES}Depot code D2X."}, indent=2),
    ]
    assert fits(page)


def test_the_address_holds_the_view_and_back_undoes_each_step(show, support):
    page = show(support)
    page.click("header >> text=30 wrong")
    settled(page).click("text=Next")
    row(page, "c56").click()
    assert (opened(page), page.url.partition("#")[2]) == (["c56"], "cases?design=cheap&kind=wrong&case=c56")
    page.reload()
    assert (opened(page), listed(page)) == (["c56"], [50, 52, 54, 56, 58])
    expect(row(page, "c56")).to_be_in_viewport()
    page.go_back()
    assert (opened(page), listed(page)) == ([], [50, 52, 54, 56, 58])
    page.go_back()
    assert listed(page) == list(range(0, 50, 2))
    page.go_back()
    assert (listed(page), page.input_value("[name=design]")) == (MISTAKES[:25], "")
    expect(page.locator("header >> text=30 wrong")).to_be_in_viewport()


@pytest.mark.parametrize(
    ("fragment", "status", "cases"),
    [
        ("case=c1", "The open case is outside these filters.", ["c1"]),
        ("case=gone&page=99", "These are 26 to 38. There is no case gone in this report.", []),
        ("design=other&page=%", "No case matches.", []),
    ],
)
def test_a_link_that_does_not_fit_the_report_says_so(show, support, fragment, status, cases):
    page = show(support, f"#cases?{fragment}")
    assert (page.inner_text("#status").endswith(status), opened(page)) == (True, cases)


def test_the_keyboard_opens_and_closes_a_row_which_never_hides_under_the_banner(show, support):
    page = show(support, width=650)
    row(page, "c30").focus()
    gap = "document.activeElement.getBoundingClientRect().top - document.querySelector('.banner').offsetHeight"
    for _ in range(12):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(gap) >= 0
    page.keyboard.press("Enter")
    assert opened(page) == ["c11"]
    page.keyboard.press("Tab")
    page.keyboard.press("Escape")
    assert opened(page) == []
    expect(row(page, "c11")).to_be_focused()


def test_opening_a_case_below_an_open_one_leaves_it_where_it_was(show, support):
    page = show(support, "#cases?case=c0")
    row(page, "c4").scroll_into_view_if_needed()
    top = row(page, "c4").bounding_box()["y"]
    row(page, "c4").click()
    assert (opened(page), row(page, "c4").bounding_box()["y"]) == (["c4"], pytest.approx(top, abs=2))


def test_a_conversation_is_shown_with_each_answer(show):
    history = [{"role": "user", "content": "Knock knock"}, {"role": "assistant", "content": STORY}]
    cases = [Case("1", "last", {"output": "x"}, earlier=["first"]), Case("2", "b", {"output": "x"}, history=history)]
    comparison = compare({"a": lambda text, history: Attempt(f"re {text}", tools=["look"])}, cases)
    page = show(comparison, "#cases?case=1")
    assert page.locator(".events blockquote").all_inner_texts() == ["first", "re first", "last", "re last"]
    assert page.locator(".tool").all_inner_texts() == ["called look"] * 2
    assert show(comparison, "#cases?case=2").locator(".turn blockquote").all_text_contents() == ["Knock knock", STORY]


def test_a_message_that_is_sent_in_place_of_the_text_is_shown_with_its_files_named(show, tmp_path):
    case = Case("c0", "a photo", {"output": "x"}, message=["Is this broken?", tmp_path / "bud.png"])
    page = show(compare({"a": lambda text: "no"}, [case]), "#cases?case=c0")
    assert page.inner_text(".sent") == "Is this broken?\n[bud.png]"


def test_with_repeats_every_run_is_there_and_the_wrong_one_is_open(show):
    answers = iter(["label_0", "slip", "label_0"])
    comparison = compare({"a": design(), "b": lambda text: next(answers)}, numbered(1), repeats=3, concurrency=1)
    page = show(comparison, "#cases?case=c0")
    assert page.locator(".given .verdict").all_inner_texts() == ["right 3 of 3", "right 2 of 3"]
    assert page.locator(".run[open] summary").all_inner_texts() == ["Run 1 right", "Run 2 wrong"]
    assert (page.locator(".run").count(), page.inner_text("#status")) == (6, "1 case, in 1 run.")


def test_a_nested_field_is_marked_and_an_answer_that_a_scorer_accepts_is_not(show):
    cases = [Case("c0", "x", {"Order.total": 5, "order.id": "a", "note": "n"})]
    designs = {"a": lambda text: {"order": {"id": "A", "total": 6, "lines": []}}}
    page = show(compare(designs, cases), "#cases?case=c0")
    assert page.locator(".design dt bdi").all_inner_texts() == ["Order.total", "order.id", "note", "order.lines"]
    assert page.locator(".design .off dd div").all_inner_texts() == ["6", "(missing)"]
    page = show(compare(designs, cases, scorer=lambda case, output: True), "#cases?case=c0")
    assert (opened(page), page.locator(".off").count()) == (["c0"], 0)


def test_a_trial_that_was_saved_with_no_transcript_shows_its_timeline(show, support, tmp_path):
    support.save(tmp_path / "c.json")
    document = json.loads((tmp_path / "c.json").read_text())
    for trial in document["trials"]:
        del trial["transcript"]
    (tmp_path / "c.json").write_text(json.dumps(document))
    page = show(compare({"old": saved(tmp_path / "c.json", "cheap")}, support.labelled), "#cases?case=c2")
    assert page.inner_text(".design pre") == support.trials["cheap"][2].timeline
    assert "cut short" in page.inner_text(".design")


@pytest.mark.parametrize("options", [{}, {"bypass_csp": True}, {"java_script_enabled": False}])
def test_hostile_text_stays_text_wherever_it_appears(show, options):
    text = f"</script><!--{HOSTILE}&kind=any#"
    cases = [Case(text, text, {text: text}, replies=[text], file_name=text)]
    page = show(compare({text: lambda text: text, "b" + text: lambda text: "not " + text}, cases), **options)
    if options.get("java_script_enabled", True):
        assert_counts_lead_to_their_cases(page, at_least=10)
        page.click("#cases > p a")
        settled(page).click(".case summary")
        settled(page).click(".permalink")
    assert page.locator(".case blockquote").first.inner_text() == text
    assert (page.evaluate("window.ran"), page.locator("main script, img").count()) == (None, 0)


def test_surrogates_and_direction_overrides_are_spelled_out_and_long_words_wrap(show):
    word = "W" * 300
    comparison = compare({word: lambda text: word, "b\u202e": lambda text: "no"}, [Case(word, "x", {word: word})])
    odd = replace(comparison.labelled[0], text="a\ud83d b\u202e c\x00 שלום 👩\u200d💻 " + "W" * 100_000)
    page = show(comparison.model_copy(update={"labelled": [odd]}))
    page.click(".case summary")
    assert page.inner_text(".message") == "a\\ud83d b\\u202e c\\u0000 שלום 👩\u200d💻 " + "W" * 100_000
    assert ("\u202e" in page.content(), fits(page)) == (False, True)
    assert_counts_lead_to_their_cases(page, at_least=10)


def test_without_javascript_the_first_mistakes_can_still_be_read(show):
    page = show(compare({"a": design(), "b": design(2)}, numbered(120)), java_script_enabled=False)
    assert "here are 50 of the 60" in page.inner_text("#plain")
    assert page.locator(".case .off dd").all_inner_texts() == ["label_1"] * 50
    assert not page.is_visible("#filters")


def test_a_file_that_was_cut_short_says_so(show, support, tmp_path):
    page, file = show(support), tmp_path / "report.html"
    file.write_bytes(file.read_bytes()[:-500])
    page.reload()
    settled(page).click("text=Next")
    assert (listed(page), page.inner_text("#status")) == ([], "The cases cannot be read: the file is cut short.")


def test_dark_mode_is_dark_and_prints_light_with_every_listed_case_unfolded(show):
    page = show(compare({"a": design(), "b": design(2)}, numbered(4)), color_scheme="dark")
    red = "parseInt(getComputedStyle(document.body).backgroundColor.slice(4))"
    assert (page.evaluate(red) < 50, page.locator(".message").count()) == (True, 0)
    page.pdf()
    page.emulate_media(media="print")
    shown = page.locator(".message").evaluate_all("all => all.map(e => e.checkVisibility())")
    assert (page.evaluate(red), shown) == (255, [True, True])
