"""The page, in a real browser."""

import base64
import io
import re

import pytest
import uvicorn
from PIL import Image
from playwright.sync_api import expect
from server.harness import CHAT, EOS, body_for, serving, wait_until
from vision_models import encoded, picture

import spurdog

MARKDOWN = "**/static/markdown"
SEEING = {"id": "seeing", "input_modalities": ["text", "image"]}
PAINTED = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
AT_END = "view => view.scrollHeight - view.scrollTop - view.clientHeight < 2"


def send(page, text):
    """Types where the focus is, and gives the request's body."""
    page.keyboard.insert_text(text)
    with page.expect_request(f"**{CHAT}") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def exchange(page, served, question, answer):
    served.gate.say([*answer.encode(), EOS])
    body = send(page, question)
    expect(page.locator(".ending").last).to_contain_text("token")
    return body


def contents(body):
    return [message["content"] for message in body["messages"]]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def until(page, selector, condition):
    """Polls from here, since the page's policy blocks the eval that Playwright's own polling needs."""
    wait_until(lambda: page.locator(selector).evaluate(condition))


def start_reply(page, served, text):
    """Asks a question whose reply comes only as the test steps the gate."""
    served.gate.say([*text.encode(), EOS])
    served.gate.shut()
    send(page, "Hi")
    served.wait_for_prompts(1)


def poll_until(page, selector, texts):
    """Has the page poll /metrics now, which saves waiting for its timer."""

    def shown():
        page.evaluate("() => document.dispatchEvent(new Event('visibilitychange'))")
        return page.locator(selector).all_text_contents() == texts

    wait_until(shown)


def list_models(page, *models):
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    page.reload()
    expect(page.locator("option")).to_have_text([model["id"] for model in models])


def serve(served, app):
    config = uvicorn.Config(app, log_config=None, ws="none", lifespan="off")
    return serving(served.llm, served.gate, uvicorn.Server(config))


def server_of(served, models, **options):
    return serve(served, spurdog.create_app(models, **options))


@pytest.mark.parametrize(
    "served", [None, pytest.param("mounted", marks=pytest.mark.exhaustive)], indirect=True
)
def test_a_reply_streams_and_stop_ends_the_work(visit, served):
    page, drops = visit(served), served.llm.stats().drops
    served.gate.say(b"Hello, world" + b"!" * 400)
    served.gate.shut()
    with page.expect_response(f"**{CHAT}") as response:
        send(page, "Hi")
    served.gate.step(5)
    expect(page.locator(".answer")).to_have_text("Hello")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".ending")).to_contain_text("Stopped · 5 tokens")
    wait_until(lambda: not served.in_flight(response.value.headers["x-request-id"]))
    served.gate.open()
    served.wait_for_prompts(0)
    assert served.llm.stats().drops == drops + 1
    body = exchange(page, served, "More", "Yes")
    assert contents(body) == ["Hi", "Hello", "More"]


@pytest.mark.exhaustive
def test_markup_stays_text_and_reasoning_is_apart(visit, agent):
    page = visit(agent)
    markup = "<img src=x onerror=alert(1)><b>é</b> [a](javascript:b)"
    exchange(page, agent, markup, f"<think><i>Hm</i></think>{markup}")
    expect(page.locator(".reasoning")).to_be_visible()
    expect(page.locator(".answer p:not(.plain)")).to_have_text(markup)
    shown = [page.locator(part).text_content() for part in (".question", ".reasoning", ".answer")]
    assert shown == [markup, "<i>Hm</i>", markup]
    assert page.locator("#turns :is(img, b, i, a)").count() == 0
    expect(page.get_by_role("status")).to_have_text(markup)


@pytest.mark.exhaustive
def test_the_keyboard_alone_sets_sends_stops_and_clears(visit, served):
    page = visit(served)

    def tab_to(control):
        for _ in range(20):
            if control.evaluate("element => element === document.activeElement"):
                return
            page.keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {control}.")

    message = page.get_by_role("textbox", name="Message")
    expect(message).to_be_focused()
    settings = {"System prompt": "Be brief.", "Temperature": 0, "Top-p": 0.9, "Top-k": 5, "Min-p": 0.1}
    for label, value in (settings | {"Max tokens": 99, "Seed": 7}).items():
        tab_to(page.get_by_label(label, exact=True))
        page.keyboard.insert_text(str(value))
    tab_to(message)
    page.keyboard.type("a")
    page.keyboard.press("Shift+Enter")
    body = exchange(page, served, "b", "Yes")
    numbers = {"temperature": 0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "max_tokens": 99, "seed": 7}
    assert numbers.items() <= body.items()
    assert body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "a\nb"},
    ]

    tab_to(page.get_by_role("button", name="New chat"))
    page.keyboard.press("Enter")
    served.gate.shut()
    assert len(send(page, "Again")["messages"]) == 2
    served.wait_for_prompts(1)
    page.keyboard.press("Escape")
    expect(page.locator(".ending")).to_contain_text("Stopped")
    expect(message).to_be_focused()


@pytest.mark.exhaustive
def test_the_load_is_live_but_only_while_the_tab_is_visible(visit, served, later):
    page = visit(served)
    served.gate.shut()
    replies = [later(served.post, CHAT, body_for(CHAT))]
    served.wait_for_prompts(1)
    served.gate.step()
    replies += [later(served.post, CHAT, body_for(CHAT)) for _ in range(2)]
    poll_until(page, "#waiting", ["2"])
    expect(page.locator("#running")).to_have_text("1")
    expect(page.locator("#cache")).to_have_text(re.compile(r"^<?[1-9]\d*%$"))
    page.evaluate("""() => {
        const rate = document.getElementById("rate");
        const note = () => Number(rate.textContent) > 0 && rate.classList.add("moved");
        new MutationObserver(note).observe(rate, {childList: true});
    }""")
    served.gate.open()
    expect(page.locator("#rate")).to_have_class("moved")
    assert all(reply.result().status_code == 200 for reply in replies)
    # A headless tab is never hidden.
    page.evaluate("() => Object.defineProperty(document, 'hidden', {value: true})")
    poll_until(page, "#running", ["\N{EN DASH}"])


@pytest.mark.exhaustive
def test_the_page_asks_for_the_key_until_it_is_right(visit, served):
    with server_of(served, served.llm, api_key="right") as locked:
        page = visit(locked)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_contain_text("refused that key")
        page.keyboard.type("right\n")
        expect(page.locator("#message")).to_be_focused()
        exchange(page, locked, "Hi", "Hello")
        expect(page.locator(".answer")).to_have_text("Hello")
        poll_until(page, "#waiting", ["0"])
        page.reload()
        expect(page.locator(".answer p:not(.plain)")).to_have_text("Hello")
        assert "right" not in page.evaluate("() => JSON.stringify(localStorage)")
        expect(visit(locked).get_by_role("alert")).to_contain_text("needs an API key")
        page.close()


def test_a_reply_is_markdown_that_can_be_copied_over_plain_http(visit, served):
    code = 'if a < b:\n    print("<b>")'
    text = (
        f"1. **One**\n\n2. [Two](https://lan.test/a)\n\n```py\n{code}\n```\n\n"
        "| a | b |\n|---|--:|\n| <i>c</i> | `d` |\n\n![Cat](http://lan.test/cat.png)"
    )
    with server_of(served, served.llm, allowed_hosts=["lan.test"]) as lan:
        page = visit(lan, "lan.test")
        assert page.evaluate("() => navigator.clipboard") is None
        exchange(page, lan, "Hi", text)
        expect(page.get_by_role("link")).to_have_text(["Two", "Cat"])
        expect(page.get_by_role("link").first).to_have_attribute("rel", "noopener noreferrer")
        expect(page.locator(".answer ol > li")).to_have_text(["One", "Two"])
        expect(page.get_by_role("cell")).to_have_text(["<i>c</i>", "d"])
        expect(page.get_by_role("cell").last).to_have_css("text-align", "right")
        assert page.locator(".answer :is(img, b, i)").count() == 0
        for name, copied in (("Copy code", code), ("Copy reply", text)):
            button(page, name).click()
            page.locator("#message").press("ControlOrMeta+a")
            page.keyboard.press("ControlOrMeta+v")
            expect(page.locator("#message")).to_have_value(copied)
        page.close()


@pytest.mark.exhaustive
def test_streaming_keeps_the_selection_and_ends_as_a_whole_parse_would(visit, served):
    page, answer = visit(served), ".answer"
    pieces = {
        "Keep this": "Keep this",
        " word\n\nb\n\n1. c\n\n2": "2",
        ". d\n\ne\n\nf|g": "f|g",
        "\n-|-\nx|y": "xy",
    }
    start_reply(page, served, "".join(pieces) + "z")
    for index, (piece, shown) in enumerate(pieces.items()):
        served.gate.step(len(piece))
        expect(page.locator(answer)).to_contain_text(shown)
        if not index:
            page.locator(".answer p").evaluate(
                "p => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 4)"
            )
    with page.expect_request(MARKDOWN) as parsed:
        served.gate.open()
    assert parsed.value.post_data == "e\n\nf|g\n-|-\nx|yz"
    expect(page.get_by_role("cell")).to_have_text(["x", "yz"])
    assert page.evaluate("() => getSelection().toString()") == "Keep"
    streamed = page.locator(answer).inner_html()
    page.reload()
    expect(page.get_by_role("cell")).to_have_count(2)
    assert page.locator(answer).inner_html() == streamed


@pytest.mark.exhaustive
def test_a_reply_is_plain_text_if_it_cannot_be_parsed(visit, served):
    page = visit(served)
    page.route(MARKDOWN, lambda route: route.abort())
    exchange(page, served, "Hi", "**Bold** <b>")
    expect(page.locator(".answer")).to_have_text("**Bold** <b>")


def test_a_reload_keeps_the_chat_the_settings_and_the_draft(visit, served):
    page = visit(served)
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Top-k").fill("5")
    page.locator("#message").focus()
    exchange(page, served, "One", "**Yes**")
    start_reply(page, served, "Half" + "!" * 100)
    served.gate.step(4)
    expect(page.locator(".answer").last).to_have_text("Half")
    page.keyboard.insert_text("Dra")
    page.reload()
    expect(page.locator(".answer")).to_have_text(["Yes", "Half"])
    expect(page.locator(".ending").last).to_contain_text("Interrupted")
    served.gate.open()
    served.wait_for_prompts(0)
    page.locator("#message").press("End")
    body = exchange(page, served, "ft", "Ok")
    assert (contents(body), body["top_k"]) == (["Be brief.", "One", "**Yes**", "Hi", "Half", "Draft"], 5)


@pytest.mark.exhaustive
def test_two_tabs_keep_their_own_chats_and_settings(visit, served):
    first = visit(served)
    exchange(first, served, "First", "Yes")
    first.get_by_label("Seed").fill("1")
    second = visit(served)
    expect(second.get_by_label("Seed")).to_have_value("1")
    assert contents(exchange(second, served, "Second", "Yes")) == ["Second"]
    second.get_by_label("Seed").fill("2")
    first.reload()
    expect(first.locator(".question")).to_have_text(["First"])
    expect(first.get_by_label("Seed")).to_have_value("1")


@pytest.mark.exhaustive
def test_a_failed_question_and_the_draft_typed_since_are_both_kept(visit, served):
    page, held = visit(served), []
    page.route(re.compile("/v1/|/metrics"), lambda route: held.append(route))
    page.keyboard.type("First\n")
    expect(page.locator(".ending")).to_contain_text("Waiting")
    page.keyboard.type("Second")
    page.route(re.compile("/v1/|/metrics"), lambda route: route.abort())
    for route in held:
        route.abort()
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    expect(page.locator("#message")).to_have_value("First\n\nSecond")
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.exhaustive
def test_a_double_click_sends_or_stops_once(visit, served):
    page = visit(served)
    served.gate.say(b"Hello" + b"!" * 100)
    served.gate.shut()
    page.keyboard.insert_text("Hi")
    button(page, "Send").dblclick()
    served.gate.step(5)
    expect(page.locator(".answer")).to_have_text("Hello")
    page.locator("#message").fill("Draft")
    # The second click comes once the reply has stopped, when a Send button could be under the pointer.
    button(page, "Stop").click()
    expect(page.locator(".ending")).to_contain_text("Stopped · 5 tokens")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.locator("#message")).to_have_value("Draft")
    expect(page.locator(".question")).to_have_text(["Hi"])


@pytest.mark.exhaustive
def test_a_question_stopped_before_its_first_token_is_sent_with_the_next(visit, served):
    page = visit(served)
    start_reply(page, served, "x" * 100)
    button(page, "Stop").click()
    expect(page.locator(".ending")).to_contain_text("Stopped")
    served.gate.open()
    served.wait_for_prompts(0)
    assert contents(exchange(page, served, "Again", "Yes")) == ["Hi\n\nAgain"]
    expect(page.locator(".question")).to_have_text(["Hi", "Again"])


@pytest.mark.exhaustive
def test_retry_and_edit_replace_what_follows_unless_they_fail(visit, served):
    page = visit(served)
    exchange(page, served, "One", "A")
    exchange(page, served, "Two", "B")
    served.gate.say([*b"C", EOS])
    with page.expect_request(f"**{CHAT}") as sent:
        button(page, "Retry").click()
    assert contents(sent.value.post_data_json) == ["One", "A", "Two"]
    expect(page.locator(".answer")).to_have_text(["A", "C"])

    button(page, "Edit").first.click()
    send(page, "x" * 600)
    expect(page.get_by_role("alert")).to_contain_text("too long")
    expect(page.locator(".answer")).to_have_text(["A", "C"])
    editor = page.get_by_role("textbox", name="Edited question")
    expect(editor).to_have_value("One" + "x" * 600)
    editor.fill("")
    assert contents(exchange(page, served, "Uno", "D")) == ["Uno"]
    expect(page.locator(".answer")).to_have_text(["D"])


@pytest.mark.exhaustive
def test_a_full_context_says_to_start_a_new_chat(visit, served):
    page = visit(served)
    send(page, "x" * 600)
    expect(page.get_by_role("alert")).to_contain_text("too long for the model, even in a new chat")
    expect(page.locator("#message")).to_have_value("x" * 600)
    page.locator("#message").fill("")
    full = "This chat has filled the model's context. Start a new chat."
    exchange(page, served, "x" * 450, "y" * 100)
    expect(page.get_by_role("alert")).to_have_text(full)
    send(page, "More")
    expect(page.locator("#message")).to_have_value("More")
    expect(page.get_by_role("alert")).to_have_text(full)
    button(page, "New chat").click()
    page.get_by_label("Max tokens").fill("2")
    page.locator("#message").focus()
    exchange(page, served, "?", "Yes")
    expect(page.locator(".ending")).to_contain_text("Cut at Max tokens")
    expect(page.locator("#problem")).to_be_empty()


@pytest.mark.exhaustive
def test_the_model_list_follows_a_restart(visit, served, agent):
    apps = [spurdog.create_app({"old": served.llm})]

    async def latest(scope, receive, send):
        await apps[-1](scope, receive, send)

    def with_an_embedder(route):
        route.fulfill(json={"data": [{"id": "embedder", "task": "embed"}, *route.fetch().json()["data"]]})

    with serve(served, latest) as server:
        page = visit(server)
        poll_until(page, "#running", ["0"])
        page.route("**/v1/models", with_an_embedder)
        apps.append(spurdog.create_app({"first": served.llm, "second": agent.llm}))
        poll_until(page, "option", ["first", "second"])
        page.get_by_label("Model", exact=True).select_option("second")
        page.reload()
        expect(page.locator("#model")).to_have_value("second")
        exchange(page, agent, "Hi", "Second")
        poll_until(page, "#running", ["0"])
        expect(page.locator(".answer")).to_have_text("Second")

        # With no polling to notice the restart, sending does. This server would accept the old name.
        page.route("**/metrics", lambda route: route.abort())
        poll_until(page, "#running", ["\N{EN DASH}"])
        apps.append(spurdog.create_app({"only": served.llm}))
        assert exchange(page, served, "Hi", "Yes")["model"] == "only"
        page.unroute_all(behavior="ignoreErrors")
        page.close()


@pytest.mark.exhaustive
def test_a_model_that_is_not_loaded_yet_can_be_asked(visit, served):
    page, held = visit(served), []
    list_models(page, {"id": "unloaded", "task": "generate"})
    page.route(f"**{CHAT}", lambda route: held.append(route))
    served.gate.say([*b"Ready", EOS])
    send(page, "Hi")
    expect(page.locator(".ending")).to_contain_text("Waiting for the model")
    expect(page.locator("dd")).to_have_text(["\N{EN DASH}"] * 4)
    wait_until(lambda: page.title() and held)  # Playwright runs a route's handler only during a call.
    held[0].continue_()
    expect(page.locator(".answer")).to_have_text("Ready")


@pytest.mark.exhaustive
def test_on_a_phone_the_chat_stays_visible_and_follows(visit, served):
    page = visit(served)
    page.set_viewport_size({"width": 320, "height": 640})
    button(page, "Settings").click()
    page.locator("#message").focus()
    first = "W" * 100 + "\n" + "a\n" * 30 + "One"
    start_reply(page, served, first + "\nb\nc\nd\nTwo\ne\nf\nThree!")
    served.gate.step(len(first))
    expect(page.locator(".answer")).to_contain_text("One")
    page.evaluate(PAINTED)  # So that only the input box changes next.
    page.keyboard.insert_text("Draft\n" * 12)
    until(page, "#scroller", AT_END)
    button(page, "Settings").click()
    served.gate.step(10)
    expect(page.locator(".answer")).to_contain_text("Two")
    until(page, "#scroller", AT_END)
    assert page.locator("#scroller").bounding_box()["height"] > 640 / 3
    for part in ("html", "#scroller", "#settings"):
        assert page.locator(part).evaluate("element => element.scrollWidth <= element.clientWidth")
    expect(button(page, "Stop")).to_be_in_viewport(ratio=1)

    page.locator("#scroller").evaluate(
        "view => new Promise(done => { view.onscroll = () => done(); view.scrollTop = 0; })"
    )
    served.gate.open()
    expect(page.locator(".answer")).to_contain_text("Three!")
    page.evaluate(PAINTED)
    assert page.locator("#scroller").evaluate("view => view.scrollTop") == 0


@pytest.mark.exhaustive
def test_each_block_takes_the_direction_of_its_text(visit, served):
    page, arabic = visit(served), "هي لغة برمجة"
    page.keyboard.insert_text(arabic)
    expect(page.locator("#message")).to_have_css("direction", "rtl")
    exchange(
        page,
        served,
        "?",
        f"Python {arabic}\n\nEnglish\n\n- {arabic}\n\n```\n{arabic}\n```\n\n{arabic}|1\n-|-",
    )
    expected = {"table": "rtl", "p >> nth=0": "rtl", "p >> nth=1": "ltr", "li": "rtl", "pre": "ltr"}
    for selector, direction in expected.items():
        expect(page.locator(f".answer {selector}")).to_have_css("direction", direction)
    expect(page.locator(".question")).to_have_css("direction", "rtl")


def give_file(page, event, data):
    """Pastes or drops a PNG."""
    page.locator("#message").evaluate(
        """(field, [type, bytes]) => {
            const files = new DataTransfer();
            files.items.add(new File([new Uint8Array(bytes)], "given.png", {type: "image/png"}));
            const options = {bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files};
            field.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
        }""",
        [event, list(data)],
    )


def choose_file(page, data):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach an image").click()
    chooser.value.set_files({"name": "chosen.png", "mimeType": "image/png", "buffer": data})


@pytest.mark.exhaustive
def test_images_are_chosen_pasted_or_dropped_for_a_model_that_takes_them(visit, served):
    page, small = visit(served), encoded(picture(8, 8))
    list_models(page, SEEING)
    page.route(f"**{CHAT}", lambda route: route.fulfill(body="data: [DONE]\n\n"))
    choose_file(page, encoded(Image.new("RGBA", (4096, 64))))
    give_file(page, "paste", small)
    give_file(page, "drop", encoded(picture(4, 4)))
    give_file(page, "drop", b"Not an image")
    expect(page.get_by_role("alert")).to_contain_text("given.png can't be read as an image")
    button(page, "Remove image 3").click()
    [parts] = contents(exchange(page, served, "What?", ""))
    assert [part["type"] for part in parts] == ["image_url", "image_url", "text"]
    scaled, same = (base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts[:2])
    scaled = Image.open(io.BytesIO(scaled))
    assert (scaled.size, scaled.getpixel((0, 0)), same) == ((2048, 32), (255, 255, 255), small)

    list_models(page, {"id": "blind", "input_modalities": ["text"]})
    expect(page.locator(".asked img").last).to_have_js_property("naturalWidth", 8)
    expect(button(page, "Attach an image")).to_be_hidden()
    page.keyboard.type("And?\n")
    expect(page.get_by_role("alert")).to_contain_text("doesn't take images")


@pytest.mark.exhaustive
def test_full_storage_loses_the_oldest_image_but_no_text(visit, served):
    page = visit(served)
    list_models(page, SEEING)
    # Leaves room for one of the images, of 16,000 characters each.
    page.evaluate("""() => {
        sessionStorage.spare = "x".repeat(24000);
        for (let size = 2 ** 22; size > 99; size /= 2) {
            try { sessionStorage[size] = "x".repeat(size); } catch {}
        }
        delete sessionStorage.spare;
    }""")
    page.keyboard.insert_text("Text")
    for seed in range(2):
        choose_file(page, encoded(picture(64, 64, seed), compress_level=0))
    expect(page.locator("#unsaved")).to_contain_text("a reload will lose the oldest images")
    page.reload()
    expect(page.locator("#message")).to_have_value("Text")
    expect(page.locator("#attachments figure").first).to_contain_text("Image lost")
    expect(page.locator("#attachments img")).to_have_attribute("alt", "Image 2")


def test_only_the_pages_files_are_served_and_under_a_policy(served):
    for path in ("/", "/static/page.js"):
        assert "default-src 'none'" in served.http.get(path).headers["content-security-policy"]
    for path in ("/static/none.js", "/static/..%2Fpage.py", "/static/"):
        assert served.http.get(path).status_code == 404
