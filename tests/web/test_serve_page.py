"""The page of `serve`, used as a visitor would."""

import re

import pytest
from playwright.sync_api import expect

from models import MARKUP, layered, nudged, safetensors
from samples import GOOD, TAMPERED


def send(page, served, form, **fields):
    page.goto(served.url)
    page.locator(f"#{form} summary").click()
    for name, value in fields.items():
        page.locator(f"#{form} [name={name}]").fill(str(value))
    page.locator(f"#{form} button").click()
    return page.frame_locator("iframe")


@pytest.mark.parametrize("repository", ["acme/single", "acme/sharded"])
@pytest.mark.parametrize(
    ("number", "verdict", "advice"),
    [(GOOD, "identical", "safe to merge"), (TAMPERED, "different", "do not merge")],
)
def test_a_pull_request_gets_the_right_answer(page, serve, repository, number, verdict, advice):
    report = send(page, serve(), "pr", repository=repository, number=number)
    expect(report.locator("h1")).to_have_text(verdict)
    expect(report.locator("#advice")).to_contain_text(advice, ignore_case=True)
    expect(report.locator("#table tbody tr").first).to_contain_text(verdict)


def test_a_pasted_address_gives_a_link_that_lasts(page, hub, serve):
    served = serve()
    report = send(page, served, "pr", repository=f"https://huggingface.co/acme/single/discussions/{TAMPERED}")
    expect(report.locator("h1")).to_have_text("different")
    assert re.fullmatch(f"{served.url}/jobs/[0-9a-f]{{32}}", page.url)

    hub.requests.clear()
    page.reload()
    expect(report.locator("h1")).to_have_text("different")
    assert hub.requests == []

    with page.expect_download() as download:
        page.get_by_role("link", name="Save").click()
    assert "<h1>different</h1>" in download.value.path().read_text()
    page.get_by_role("link", name="Markdown").click()
    expect(page.locator("body")).to_contain_text("do not merge", ignore_case=True)


def test_two_models_are_compared_under_the_forms_options(page, hub, serve):
    source = layered(3)
    hub.add("acme/source", {"model.safetensors": safetensors(source)})
    hub.add("acme/export", {"model.safetensors": safetensors(nudged(source, {"h.1.mlp.weight": 0.25}))})
    served = serve()
    for options, verdict in [
        ({}, "different"),
        ({"atol": "0.3"}, "close"),
        ({"rtol": "1e-1"}, "close"),
        ({"rtol": "1e-2"}, "different"),
        ({"ignore": "embed.*\n\n h.1.* \n"}, "identical"),
    ]:
        report = send(page, served, "compare", source="acme/source", export="hf://acme/export@main", **options)
        expect(report.locator("h1")).to_have_text(verdict)


def test_a_job_shows_its_progress_and_can_be_cancelled(page, hub, serve):
    size = 8_000_000
    hub.add("acme/source", {"model.safetensors": safetensors({"weight": [1] * size})})
    hub.add("acme/export", {"model.safetensors": safetensors({"weight": [2] * size})})
    hub.latency = 0.5
    report = send(page, serve(), "compare", source="acme/source", export="acme/export")
    expect(page.get_by_role("status")).to_have_text("Reading the headers")
    page.reload()
    page.locator("#detail", has_text=re.compile(r"^[\d.]+ of [\d.]+ MB$")).wait_for()
    page.get_by_role("button", name="Cancel").click()
    expect(report.locator("h1")).to_have_text("error")
    expect(report.locator("#findings")).to_contain_text("Cancelled")


def test_a_full_queue_says_so(page, hub, serve):
    hub.latency = 20
    served = serve()
    served.wait_for(served.submit(command="pr", repository="acme/single", number=GOOD), "running")
    waiting = [served.submit(command="pr", repository="acme/single", number=GOOD) for _ in range(16)]
    send(page, served, "pr", repository="acme/single", number=GOOD)
    expect(page.locator("#pr [role=alert]")).to_contain_text("The queue is full")
    page.goto(f"{served.url}/jobs/{waiting[2]}")
    expect(page.locator("#detail")).to_have_text("3 jobs are ahead of this one.")


def test_a_refusal_is_shown_as_text(page, serve):
    send(page, serve(), "pr", repository="<img src=x>", number=1)
    expect(page.locator("#pr [role=alert]")).to_contain_text('"<img src=x>" is not a repository')
    assert page.locator("img").count() == 0


def test_a_report_cannot_act_as_the_page(page, hub, serve):
    hub.add("acme/source", {"model.safetensors": safetensors({MARKUP: [1, 2]})})
    hub.add("acme/export", {"model.safetensors": safetensors({MARKUP: [1, 3]})})
    report = send(page, serve(), "compare", source="acme/source", export="acme/export")
    expect(report.locator("#table td.name")).to_have_text(MARKUP)
    page.goto(f"{page.url}/report.html")
    assert page.evaluate("window.origin") == "null"


def test_an_unknown_link_explains_itself(page, serve):
    page.goto(f"{serve().url}/jobs/{'0' * 32}")
    expect(page.get_by_role("alert")).to_contain_text("There is no such job")
    expect(page.get_by_role("button", name="Cancel")).to_be_hidden()
