"""The page of `serve`, used as a visitor would."""

import re

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import save

from models import MARKUP, layered, nudged, safetensors
from samples import BOTH, GOOD, TAMPERED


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


@pytest.mark.parametrize("ending", ["", "/report.html", "/report.md"])
def test_an_unknown_link_explains_itself(page, serve, ending):
    page.goto(f"{serve().url}/jobs/{'0' * 32}{ending}")
    expect(page.locator("body")).to_contain_text("There is no such job")
    expect(page.locator("body")).not_to_contain_text("{")
    expect(page.get_by_role("button", name="Cancel")).to_be_hidden()


def test_a_cast_is_said_at_the_top_and_can_be_allowed(page, hub, serve):
    weights = torch.load(BOTH / "pytorch_model.bin")
    cast = save(
        {name: it.bfloat16() if it.is_floating_point() else it for name, it in weights.items()}, {"format": "pt"}
    )
    number = hub.repositories["acme/single"].pull_request({"model.safetensors": cast})
    report = send(page, serve(), "pr", repository="acme/single", number=number)
    expect(report.locator("header")).to_contain_text("bf16")
    page.get_by_role("button", name="Run again with casts allowed").click()
    expect(report.locator("h1")).to_have_text("close")
    expect(page.locator("#options")).to_have_text("--allow-cast")


def test_a_job_can_be_edited_and_no_option_stays_in_force_unseen(page, serve):
    report = send(page, serve(), "pr", repository="acme/single", number=TAMPERED, atol="0.5")
    expect(page.locator("h1")).to_have_text(f"Pull request {TAMPERED} of acme/single")
    page.go_back()
    expect(page.locator("#pr [name=atol]")).to_be_visible()
    expect(page.locator("#pr summary")).to_contain_text("1 in force")
    page.go_forward()
    page.get_by_role("link", name="Edit and run again").click()
    expect(page.locator("#pr [name=atol]")).to_have_value("0.5")
    page.locator("#pr [name=atol]").fill("")
    page.locator("#pr [name=number]").fill(str(GOOD))
    page.locator("#pr button").click()
    expect(report.locator("h1")).to_have_text("identical")


def test_the_report_is_there_after_back(page, serve):
    report = send(page, serve(), "pr", repository="acme/single", number=GOOD)
    for link in ["Markdown", "New", "JSON"] * 5:
        expect(report.locator("h1")).to_have_text("identical")
        with page.expect_navigation():
            page.get_by_role("link", name=link, exact=True).click()
        page.go_back()


def test_a_double_click_makes_one_job(page, serve):
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    page.goto(serve().url)
    page.locator("#pr [name=repository]").fill(f"acme/single@refs/pr/{GOOD}")
    page.locator("#pr button").dblclick(delay=30)
    expect(page.frame_locator("iframe").locator("h1")).to_have_text("identical")
    assert len(posts) == 1


@pytest.mark.parametrize(
    "address", ["www.huggingface.co/acme/single/discussions/2", "hf.co/acme/single/tree/refs%2Fpr%2F2"]
)
def test_other_pasted_addresses_are_taken(page, serve, address):
    expect(send(page, serve(), "pr", repository=address).locator("h1")).to_have_text("different")


def test_a_stalled_job_is_cancelled_without_its_timeout(page, hub, serve):
    hub.fail("stall", path="/files/")
    report = send(page, serve(HF_HUB_DOWNLOAD_TIMEOUT="3600"), "pr", repository="acme/single", number=GOOD)
    while not hub.downloaded():
        page.wait_for_timeout(20)
    page.get_by_role("button", name="Cancel").click()
    expect(report.locator("#findings")).to_contain_text("Cancelled")


def test_a_wait_on_a_rate_limit_is_explained(page, hub, serve):
    hub.fail(429, headers={"Retry-After": "200"})
    send(page, serve(), "pr", repository="acme/single", number=GOOD)
    expect(page.locator("#detail")).to_contain_text(re.compile(r"Waiting \d+ s.*Too Many Requests"))


def test_a_shared_server_gives_no_advice_to_log_in(page, hub, serve):
    hub.add("acme/gated", {"pytorch_model.bin": BOTH / "pytorch_model.bin"}, "gated").pull_request(
        {"a.safetensors": b"a"}
    )
    report = send(page, serve("--allow-host", "lab.example"), "compare", source="acme/gated", export="acme/single")
    expect(report.locator("#findings")).to_contain_text("gated")
    expect(report.locator("#findings")).not_to_contain_text(re.compile("HF_TOKEN|hf auth login"))


def test_a_closed_pull_request_says_so_and_its_markdown_can_be_copied(page, hub, serve):
    hub.repositories["acme/sharded"].discussions[TAMPERED].status = "closed"
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    report = send(page, serve(), "pr", repository="acme/sharded", number=TAMPERED)
    expect(report.locator("header")).to_contain_text("closed")
    expect(report.locator("#table tbody tr").first).to_contain_text(re.compile(r"-of-\d+\.safetensors"))
    page.get_by_role("button", name="Copy Markdown").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert "Do not merge" in page.evaluate("navigator.clipboard.readText()")
