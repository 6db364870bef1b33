"""The example service's pages, served by uvicorn and used through Chromium. Every reply here is simulated."""

import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import httpx2
import pytest
import uvicorn
from comparison_page import browser as browser
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from tierroute import Answer, Prompt, Router
from tierroute.examples.service import Caller, create_app, sessions
from tierroute.examples.warranty_desk import desk
from tierroute.examples.warranty_desk.database import Database
from tierroute.examples.warranty_desk.stand_in import stand_in
from tierroute.testing import Fault, Reply, Simulator

CALLERS = {
    "tom": Caller(name="Tom", tenant="acme"),
    "maya": Caller(name="Maya", tenant="acme"),
    "ana": Caller(name="Ana", tenant="acme", may_decide=True),
    "ben": Caller(name="Ben", tenant="acme", may_decide=True),
    "other-tom": Caller(name="Tom", tenant="rival", may_decide=True),
}
CRACKED = "AO-20117 has a cracked hinge, photo attached."
POSTAGE = f"{CRACKED} Please refund my $8.50 postage."
MARKUP = "</p></textarea>\"'><script>window.ran=1</script><img src=x onerror=window.ran=1>{{7*7}}" + "w" * 200
CHAT = "/chats/0123456789abcdef"
DIES_IN = """
import os, sys
from tierroute.examples.warranty_desk.database import Database
from tierroute.testing import simulated
flow, store, method, text = sys.argv[1:]
setattr(Database, method, lambda *_: os._exit(9))
chat = simulated(flow, store=store, lease_seconds=1).thread("Tom/0123456789abcdef", tenant="acme")
chat.send(text, deps=Database(), tags={"customer": "Tom"})
"""

expect.set_options(timeout=30_000)


class Records(Database):
    """One database for a whole test, whose lookups can be held up and whose refunds can break off."""

    def __init__(self):
        super().__init__()
        self.is_open, self.breaks_off = threading.Event(), False
        self.is_open.set()

    def order(self, order_id):
        assert self.is_open.wait(60)
        return super().order(order_id)

    def add_refund(self, order_id, usd):
        if self.breaks_off:
            raise TimeoutError("the bank did not answer")
        return super().add_refund(order_id, usd)

    @property
    def written(self):
        """How many claims, and how many refunds."""
        return len(self.query("SELECT * FROM claims WHERE number > 7003")), len(self.query("SELECT * FROM refunds"))


class Visitor:
    """A signed-in person without a browser, who can send what no page would."""

    def __init__(self, url, token):
        self.http = httpx2.Client(base_url=url, trust_env=False, verify=False, follow_redirects=True, timeout=60)
        self.url, self.csrf = url, self._csrf_in(self.http.get("/"))
        self.csrf = self._csrf_in(self.post("/sign-in", token=token))

    def _csrf_in(self, response):
        return re.search(r'name="csrf" value="(\w+)"', response.text)[1]

    def post(self, path, **fields):
        return self.http.post(path, data={"csrf": self.csrf} | fields, headers={"Origin": self.url})

    def say(self, text, message_id="m1"):
        return self.post(f"{CHAT}/messages", text=text, message_id=message_id)

    def items(self):
        return [link.replace("&amp;", "&") for link in re.findall(r'/inbox/item[^"]+', self.http.get("/inbox").text)]


class Site:
    def __init__(self, app, url, store):
        self.url, self.records, self._app, self.store = url, Records(), app, store
        self.use("loop")

    def use(self, design):
        client = Simulator(respond=stand_in).async_client()
        flow = Path(desk.__file__).with_name(f"{design}.yaml")
        self.serve(Router.from_file(flow, client=client, store=self.store, make_deps=lambda: self.records))

    def serve(self, router):
        self.router = self._app.state.desk = router

    def lose_a_worker_in(self, method):
        words = [sys.executable, "-c", DIES_IN, Path(desk.__file__).with_name("loop.yaml"), self.store, method, CRACKED]
        assert subprocess.run(words, env={"HOME": str(self.store.parent)}, timeout=120).returncode == 9
        while self.router.runs(subtype="running"):
            time.sleep(0.05)

    def visitor(self, token):
        return Visitor(self.url, token)

    def waiting_refund(self, token="tom"):
        self.visitor(token).say(POSTAGE)
        [link] = self.visitor("ben").items()
        return link


@pytest.fixture(scope="module")
def server():
    app = create_app(Router(Prompt("unused"), client=Simulator().async_client()), CALLERS)
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, timeout_graceful_shutdown=5))
    (thread := threading.Thread(target=server.run)).start()
    while not server.started:
        assert thread.is_alive()
        time.sleep(0.02)
    yield app, f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    server.should_exit = True
    thread.join()


@pytest.fixture
def site(server, tmp_path):
    yield (site := Site(*server, tmp_path / "desk.db"))
    site.records.is_open.set()


@pytest.fixture
def sign_in(browser, site):
    """On a phone, by keyboard. No page may throw, break the CSP, ask another server for anything, or stick out."""
    contexts, faults = [], []

    def open_page(token, path=None, **options):
        contexts.append(context := browser.new_context(**{"viewport": {"width": 360, "height": 740}} | options))
        context.on("request", lambda request: request.url.startswith(site.url) or faults.append(request.url))
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda message: "Security Policy" in message.text and faults.append(message.text))
        page = context.new_page()
        page.goto(site.url)
        page.get_by_label("Your access token").fill(token)
        page.keyboard.press("Enter")
        page.wait_for_url(re.compile("/chats/|/inbox"))
        if path:
            page.goto(site.url + path)
        return page

    yield open_page
    for context in contexts:
        faults += [page.url for page in context.pages if page.evaluate("document.body.scrollWidth > innerWidth")]
        context.close()
    assert faults == []


def say(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Your message").fill(text)
    page.keyboard.press("Enter")


def lines(page):
    return page.locator("#lines")


# The chat.


def test_a_question_an_answer_an_approval_and_the_reply(sign_in, site):
    tom = sign_in("tom")
    say(tom, "The hinge has cracked. Please refund my $8.50 postage.")
    expect(lines(tom)).to_contain_text("Could you send your order id and photos?")
    expect(tom.get_by_text("The models are simulated")).to_be_visible()
    say(tom, "AO-20117, photo attached.")
    expect(lines(tom)).to_contain_text("Waiting for approval")

    ana = sign_in("ana", color_scheme="dark")
    ana.get_by_role("link", name="Refund $8.50 for order AO-20117").press("Enter")
    expect(ana.locator("#call dl")).to_have_text(re.compile(r"Order id\s+AO-20117\s+Amount\s+\$8.50"))
    expect(ana.locator(".lines .user")).to_have_count(2)
    expect(ana.locator("#confirmed")).to_contain_text(re.compile(r"Under warranty\s+Yes"))
    assert site.records.written == (1, 0)
    ana.get_by_role("button", name="Approve").press("Enter")
    expect(ana.locator("#outcome")).to_have_text("Ana approved it. It has now been carried out.")

    expect(lines(tom)).to_contain_text("Your claim number is CL-7004")
    expect(lines(tom)).to_contain_text("Your refund of $8.50 has been issued")
    expect(lines(tom)).not_to_contain_text("Waiting")
    assert site.records.written == (1, 1)


def test_a_closed_tab_loses_nothing_and_a_new_one_attaches(sign_in, site):
    site.records.is_open.clear()
    first = sign_in("tom")
    first.get_by_label("Your message").fill(CRACKED)
    first.get_by_role("button", name="Send").dblclick()
    expect(first.locator("#progress")).to_have_text("Looking up your order")
    second = first.context.new_page()
    first.close()
    second.goto(site.url)
    expect(second.locator("#progress")).to_have_text("Looking up your order")
    site.records.is_open.set()
    expect(lines(second)).to_contain_text("CL-7004")
    expect(second.locator("#progress")).to_be_hidden()
    expect(second.locator("#lines .user")).to_have_count(1)
    assert site.records.written == (1, 0)


def test_a_message_whose_response_was_lost_is_sent_again_and_answered_once(sign_in, site):
    def lose_the_response(route):
        route.fetch(headers=route.request.headers | {"Origin": site.url})
        route.abort()

    tom = sign_in("tom")
    tom.route("**/messages", lose_the_response, times=1)
    say(tom, CRACKED)
    expect(tom.get_by_role("alert")).to_contain_text("may not have arrived")
    assert site.records.written == (1, 0)
    with tom.expect_response("**/messages"):
        tom.get_by_role("button", name="Send").click()
    expect(lines(tom)).to_contain_text("CL-7004")
    assert len(site.router.runs()) == 1


def test_a_failure_is_put_plainly_and_can_be_tried_again(sign_in, site):
    sim = Simulator(Fault.status(529), "Here now.", Reply("", stop_reason="refusal"))
    site.serve(Router(Prompt("answer"), client=sim.async_client(), retries=0))
    tom = sign_in("tom")
    say(tom, "Hello?")
    expect(lines(tom)).to_contain_text("Something went wrong on our side")
    assert not re.search("529|overloaded|error_", tom.content())
    tom.get_by_role("button", name="Try again").click()
    expect(tom.locator("#lines li p")).to_have_text(["Hello?", "Here now."])
    say(tom, "And this?")
    expect(lines(tom)).to_contain_text("Please put it another way")
    expect(tom.get_by_role("button", name="Try again")).to_be_hidden()


def test_a_turn_whose_worker_died_can_be_tried_again(site):
    site.lose_a_worker_in("order")
    tom = site.visitor("tom")
    assert "Something went wrong on our side" in tom.http.get(CHAT).text
    assert ("CL-7004" in tom.post(f"{CHAT}/retry").text, site.records.written) == (True, (1, 0))


def test_a_turn_that_a_deploy_has_overtaken_says_so(site):
    site.lose_a_worker_in("order")
    site.use("chain")
    refused = site.visitor("tom").post(f"{CHAT}/retry")
    assert (refused.status_code, "The desk has changed" in refused.text) == (409, True)


def test_what_people_write_stays_text_and_a_denial_keeps_its_reason_inside(sign_in, site):
    tom = sign_in("tom")
    say(tom, f"{POSTAGE} {MARKUP}")
    expect(lines(tom)).to_contain_text("Waiting for approval")
    expect(lines(tom)).to_contain_text(MARKUP)
    ana = sign_in("ana")
    ana.locator("#waiting a").click()
    expect(ana.locator(".lines")).to_contain_text(MARKUP)
    ana.get_by_label("Or deny it").fill(f"Suspicious {MARKUP}")
    ana.keyboard.press("Enter")
    expect(ana.locator("#outcome")).to_contain_text(f"not carried out. Reason: Suspicious {MARKUP}")
    expect(lines(tom)).to_contain_text("This was not approved")
    assert "Suspicious" not in tom.content()
    assert [page.evaluate("window.ran") for page in (tom, ana)] == [None, None]
    assert site.records.written == (1, 0)


def test_a_customer_is_sent_no_facts_costs_or_reasons_for_staff(site):
    tom = site.visitor("tom")
    sent = tom.say("AO-19004 has a cracked hinge, photo attached.").text + tom.http.get(CHAT).text
    assert "Looking up your order" in sent
    assert "A person will take over" in sent
    assert not re.search(r"over \$400|549\.|Condor|HO-1|lookup_order|claude-|cost", sent)


def test_a_message_that_comes_three_times_at_once_is_answered_once(site):
    tom = site.visitor("tom")
    with ThreadPoolExecutor() as pool:
        assert {response.status_code for response in pool.map(tom.say, [CRACKED] * 3)} == {200}
    assert (len(site.router.runs()), site.records.written) == (1, (1, 0))


@pytest.mark.parametrize(
    ("text", "message_id", "status"),
    [(" ", "m2", 422), ("x" * 10_001, "m2", 422), ("x" * 210_000, "m2", 413), ("Hi", "", 422), ("Other", "m1", 422)],
    ids=["blank", "long", "huge", "no id", "known id"],
)
def test_a_bad_message_is_refused(site, text, message_id, status):
    tom = site.visitor("tom")
    tom.say("Hello.")
    assert (tom.say(text, message_id).status_code, len(site.router.runs())) == (status, 1)


# The inbox.


def test_an_approval_after_the_customer_wrote_again_does_nothing(sign_in, site):
    ana = sign_in("ana", site.waiting_refund())
    site.visitor("tom").say("Forget the postage.", "m2")
    ana.get_by_role("button", name="Approve").click()
    expect(ana.get_by_role("alert")).to_contain_text("Your answer was not used")
    expect(ana.locator("#outcome")).to_contain_text("The customer wrote again")
    assert site.records.written == (1, 0)


@pytest.mark.parametrize(
    ("answer", "words", "refunds"), [("denied", "Ben denied it", 0), ("approved", "Ben approved it", 1)]
)
def test_a_colleagues_answer_stands(site, answer, words, refunds):
    link = site.waiting_refund()
    assert "was not used" not in site.visitor("ben").post(link, answer=answer, reason="No receipt.").text
    late = site.visitor("ana").post(link, answer="approved").text
    assert ("was not used" in late, words in late, site.records.written) == (True, True, (1, refunds))


def test_an_approval_that_changed_the_amount_shows_what_was_paid(site):
    link, [run] = site.waiting_refund(), site.router.runs()
    site.router.resume(run.run_id, answers=[Answer(run.pending[0].id, approve=True, arguments={"amount": 5})])
    page = site.visitor("ana").http.get(link).text
    assert ("Refund $5.00" in page, "Someone approved it. It has now been carried out" in page) == (True, True)


def test_two_answers_at_once_make_one_refund_and_one_of_them_is_told(site):
    link, deciders = site.waiting_refund(), [site.visitor("ana"), site.visitor("ben")]
    with ThreadPoolExecutor() as pool:
        pages = list(pool.map(lambda each: each.post(link, answer="approved").text, deciders))
    assert (sorted("was not used" in page for page in pages), site.records.written) == ([False, True], (1, 1))


def test_an_approval_that_has_expired_says_so(site):
    permissions = replace(site.router.workflow.spec.permissions, approval_seconds=0.001)
    site.serve(site.router.with_options(permissions=permissions))
    link, ana = site.waiting_refund(), site.visitor("ana")
    assert "Nothing is waiting" in ana.http.get("/inbox").text
    late = ana.post(link, answer="approved").text
    assert ("was not used" in late, "Nobody answered in time" in late, site.records.written) == (True, True, (1, 0))
    assert "Nobody approved this in time" in site.visitor("tom").http.get(CHAT).text


@pytest.mark.parametrize(
    ("button", "words", "refunds"),
    [("It went through", "so it was not made again", 0), ("It did not", "It has now been carried out", 1)],
)
def test_a_write_in_doubt_is_checked(sign_in, site, button, words, refunds):
    site.records.breaks_off = True
    assert "for someone to check" in site.visitor("ben").post(site.waiting_refund(), answer="approved").text
    assert "a person is checking" in site.visitor("tom").http.get(CHAT).text
    site.records.breaks_off = False
    ana = sign_in("ana")
    ana.get_by_role("link", name="Needs checking").click()
    ana.get_by_role("button", name=button).click()
    expect(ana.locator("#outcome")).to_contain_text(words)
    assert site.records.written == (1, refunds)


def test_a_write_that_a_dead_worker_left_is_in_the_inbox(site):
    site.lose_a_worker_in("add_claim")
    ana = site.visitor("ana")
    [link] = ana.items()
    assert "Open a claim for order AO-20117" in ana.http.get(link).text
    assert ("now been carried out" in ana.post(link, answer="not_happened").text, site.records.written) == (
        True,
        (1, 0),
    )


def test_claimed_facts_stand_apart_and_a_programs_message_is_shown(sign_in, site):
    site.use("chain")
    message = {"text": f"From: tom@example.com\n\n{POSTAGE}"}
    site.visitor("tom").http.put("/messages/m1", json=message, headers={"Authorization": "Bearer tom"})
    ana = sign_in("ana")
    ana.get_by_role("link", name="Sent by a program").click()
    expect(ana.locator(".lines")).to_contain_text(POSTAGE)
    expect(ana.locator("#claimed")).to_contain_text("tom@example.com")
    expect(ana.locator("#confirmed")).not_to_contain_text("tom@example.com")


@pytest.mark.parametrize(
    "fields", [{"answer": "denied", "reason": " "}, {"answer": "happened"}, {"answer": "maybe"}, {}]
)
def test_a_bad_answer_is_refused(site, fields):
    assert site.visitor("ana").post(site.waiting_refund(), **fields).status_code == 422
    assert site.router.runs()[0].subtype == "paused"


# Who may see and do what.


def test_nobody_approves_their_own_chats_call(site):
    link, ana = site.waiting_refund("ana"), site.visitor("ana")
    assert "a colleague must decide" in ana.http.get(link).text
    assert (ana.post(link, answer="approved").status_code, site.records.written) == (403, (1, 0))


@pytest.mark.parametrize(("token", "status"), [("maya", 403), ("other-tom", 404)])
def test_other_customers_and_tenants_see_nothing_and_decide_nothing(site, token, status):
    link, other = site.waiting_refund(), site.visitor(token)
    assert "AO-20117" not in "".join(other.http.get(path).text for path in (CHAT, "/chats", "/inbox", link))
    assert (other.http.get(link).status_code, other.post(link, answer="approved").status_code) == (status, status)
    assert other.say("Forget the postage.").status_code == 200
    assert (len(site.router.runs(subtype="paused")), site.records.written) == (1, (1, 0))


def test_every_form_needs_its_token_and_our_origin(site):
    link, ana, ben = site.waiting_refund(), site.visitor("ana"), site.visitor("ben")
    fields = {"answer": "approved", "text": "Hello.", "message_id": "m", "token": "tom"}
    forgeries = [(ana.csrf, origin) for origin in (None, "null", "http://127.0.0.1:1", f"{site.url}.example")]
    forgeries += [(csrf, site.url) for csrf in ("", "é", ben.csrf)]
    for path in (link, f"{CHAT}/messages", f"{CHAT}/retry", "/sign-in", "/sign-out"):
        for csrf, origin in forgeries:
            response = ana.http.post(path, data=fields | {"csrf": csrf}, headers={"Origin": origin} if origin else {})
            assert response.status_code == 403, (path, csrf, origin)
    assert (len(site.router.runs()), site.records.written) == (1, (1, 0))


def test_a_form_on_another_origin_is_refused_even_with_the_token(sign_in, site):
    link = site.waiting_refund()
    ana = sign_in("ana", link)
    csrf = ana.locator("[name=csrf]").first.input_value()
    form = f'<form method=post action="{site.url}{link}"><input name=csrf value={csrf}><button name=answer value=yes>'
    ana.goto("about:blank")
    ana.set_content(form)
    with ana.expect_response(re.compile("/inbox/item")) as response:
        ana.get_by_role("button").click()
    assert (response.value.status in (401, 403), site.records.written) == (True, (1, 0))


def test_the_cookie_is_out_of_a_scripts_reach_and_signing_out_ends_it(sign_in, site):
    tom = sign_in("other-tom", CHAT)
    [cookie] = tom.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], "other-tom" in cookie["value"]) == (True, "Lax", False)
    assert "default-src 'none'" in tom.reload().headers["content-security-policy"]
    tom.get_by_role("button", name="Sign out").click()
    tom.wait_for_url("**/sign-in")
    tom.goto(site.url + CHAT)
    tom.get_by_label("Your access token").fill("wrong")
    tom.keyboard.press("Enter")
    expect(tom.get_by_role("alert")).to_have_text("That token is not known.")


def test_over_https_the_cookie_is_secure(site):
    client = TestClient(create_app(site.router, CALLERS), base_url="https://testserver")
    assert "; Secure" in client.get("/sign-in").headers["Set-Cookie"]


def test_a_cookie_that_is_altered_or_old_signs_nobody_in(site, monkeypatch):
    ana = site.visitor("ana")
    cookie = ana.http.cookies["desk_session"]
    assert ana.http.get("/messages/m1").status_code == 401  # The routes for programs take no cookie.
    assert ana.http.get("/inbox", headers={"Cookie": f"desk_session=9{cookie}"}, follow_redirects=False).is_redirect
    monkeypatch.setattr(sessions, "_SESSION_SECONDS", -1)
    assert site.visitor("ana").http.get("/inbox").url.path == "/sign-in"
