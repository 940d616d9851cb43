"""The page that --html writes."""

import json
import math
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from models import MARKUP, layered, nudged, safetensors

SOURCE = layered(12)
EXPORT = nudged(SOURCE, {"h.2.mlp.weight": 2**-12, "h.10.attn.weight": 0.5})
del EXPORT["h.5.mlp.weight"]


@pytest.fixture
def show(binary, page, tmp_path):
    """Runs a command on models, given as tensors or as bytes, opens its page and returns its exit status."""

    def run(command, *models, options=()):
        paths = [tmp_path / f"{number}.safetensors" for number in range(len(models))]
        for path, model in zip(paths, models, strict=True):
            path.write_bytes(model if isinstance(model, bytes) else safetensors(model))
        report = tmp_path / "report.html"
        done = subprocess.run([binary, command, *paths, *options, "--html", report], stdout=subprocess.DEVNULL)
        page.goto(report.as_uri())
        return done.returncode

    return run


def names(page):
    return page.locator("#table td.name").all_inner_texts()


def sort_by(page, title):
    page.locator("#table th").get_by_role("button", name=title).click()


def test_one_file_holds_the_verdict_and_findings(show, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    assert show("compare", SOURCE, EXPORT) == 1
    expect(page.locator("h1")).to_have_text("different")
    expect(page.locator("#findings")).to_contain_text("h.5.mlp.weight")
    assert requests == [page.url]


def test_the_verdict_shows_without_scripts(show, page, browser):
    show("compare", SOURCE, EXPORT)
    with browser.new_context(java_script_enabled=False) as context:
        plain = context.new_page()
        plain.goto(page.url)
        assert plain.locator("h1").text_content() == "different"
        assert "h.5.mlp.weight" in plain.locator("#findings").inner_text()


def test_a_pass_that_a_gate_refuses_does_not_look_like_a_pass(show, page):
    assert show("compare", SOURCE, SOURCE) == 0
    expect(page.locator(".sign")).to_have_text("✓")
    expect(page.locator("#plot")).to_be_hidden()
    assert show("compare", SOURCE, SOURCE, options=["--ignore", "unused", "--strict"]) == 1
    expect(page.locator("h1")).to_have_text("identical")
    expect(page.locator(".sign")).to_have_text("✕")
    expect(page.locator("header")).to_contain_text("not passed")


def test_the_map_marks_each_status_with_a_sign_and_each_error_with_a_shade(show, page):
    show("compare", SOURCE, EXPORT)
    rows = {row.locator("th").inner_text(): row.locator("td") for row in page.locator("#map tbody tr").all()}
    signs = {kind: "".join(cells.all_inner_texts()) for kind, cells in rows.items()}
    assert signs == {"attn.weight": "==========≠=", "mlp.weight": "==≠==\N{MINUS SIGN}======"}
    expect(rows["mlp.weight"].nth(2)).to_contain_class("shade-0")
    expect(rows["attn.weight"].nth(10)).to_contain_class("shade-4")
    rows["mlp.weight"].nth(2).click()
    assert names(page) == ["h.2.mlp.weight"]


def test_a_map_too_small_for_every_kind_keeps_the_faulty_one(show, page):
    source = layered(2, [f"kind{number:03}" for number in range(100)])
    show("compare", source, nudged(source, {"h.1.kind099": 1}))
    expect(page.locator("#map td.fail")).to_have_attribute("title", "h.1.kind099: different, 1")
    expect(page.locator("#map")).to_contain_text("68 more kinds")


def test_the_plot_goes_by_layer(show, page):
    show("compare", SOURCE, EXPORT)
    errors = {2: "2.44e-4", 10: "0.5"}
    assert page.locator("#plot circle").all_text_contents() == [f"h.{n}: {errors.get(n, 0)}" for n in range(12)]
    heights = [float(point.get_attribute("cy")) for point in page.locator("#plot circle").all()]
    assert heights[10] < heights[2] < heights[0]
    page.locator("#metric").select_option("mean absolute")
    expect(page.locator("#plot circle").nth(10)).to_have_text("h.10: 0.125")


def test_without_layer_numbers_the_plot_follows_the_entries(show, page):
    source = {"a": [1, 2], "b": [3, 4], "c": [5, 6]}
    show("compare", source, nudged(source, {"b": 0.25, "c": math.nan}))
    expect(page.locator("#plot p")).to_contain_text("in the order of the report")
    points = page.locator("#plot circle").all_text_contents()
    assert points == ["a: 0", "b: 0.25", "c: not finite"]


def test_parity_is_plotted_by_node(show, page):
    case = Path(__file__).parents[1] / "cases/parity/wrong-graph-right-weights"
    models = [(case / name).read_bytes() for name in ("good.onnx", "bad.onnx")]
    assert show("parity", *models, options=["--engine", "embedded"]) == 1
    expect(page.locator(".inputs")).to_contain_text("rten")
    expect(page.locator("#plot p")).to_contain_text("step by step")
    points = page.locator("#plot circle").all_text_contents()
    assert points[:3] == ["/c1/Conv: 0", "/Relu: 0", "/c2/Conv: 0"]
    assert page.locator("#plot circle.fail").first.text_content().startswith("/Relu_1: 0.")


def test_a_layer_without_figures_is_not_plotted_as_zero(show, page):
    show("compare", SOURCE, EXPORT | {"h.0.mlp.weight": [7, 7]})
    assert page.locator("#plot circle").all_text_contents()[:2] == ["h.1: 0", "h.2: 2.44e-4"]
    expect(page.locator("#plot p")).to_contain_text("no error was measured")


def test_the_table_sorts_searches_and_filters(show, page):
    show("compare", SOURCE, EXPORT)
    assert set(names(page)[:3]) == {"h.2.mlp.weight", "h.10.attn.weight", "h.5.mlp.weight"}
    sort_by(page, "Max abs")
    assert names(page)[:2] == ["h.10.attn.weight", "h.2.mlp.weight"]
    sort_by(page, "Max abs")
    assert names(page)[:2] == ["h.2.mlp.weight", "h.10.attn.weight"]
    sort_by(page, "Name")
    page.get_by_role("searchbox").fill("ATTN h.")
    assert names(page) == [f"h.{layer}.attn.weight" for layer in range(12)]
    page.get_by_role("button", name="different 2").click()
    assert names(page) == ["h.10.attn.weight"]
    page.get_by_role("searchbox").fill("absent")
    expect(page.get_by_role("status")).to_have_text("Nothing matches.")


def test_100_000_tensors_make_a_small_document(show, page):
    source = layered(250, [f"experts.{number}.weight" for number in range(400)])
    show("compare", source, nudged(source, {"h.249.experts.399.weight": 1}))
    expect(page.get_by_role("status")).to_contain_text("50 of 100,001")
    assert names(page)[0] == "h.249.experts.399.weight"
    assert page.locator("#map td.fail").count() == 1
    assert page.locator("*").count() < 3000
    sort_by(page, "Name")
    page.get_by_role("button", name="Next").click()
    assert names(page)[0] == "h.0.experts.49.weight"
    page.get_by_role("searchbox").fill("h.123.experts.45.")
    assert names(page) == ["h.123.experts.45.weight"]


def test_a_models_text_stays_text(show, page):
    layer = f"{MARKUP}.1.{MARKUP}"
    source = {layer: [1, 2], MARKUP: [3, 4], "__proto__": [5, 6], "a\N{RIGHT-TO-LEFT OVERRIDE}b\n": [7, 8]}
    show("compare", source, nudged(source, dict.fromkeys(source, 1)))
    assert set(names(page)) == {layer, MARKUP, "__proto__", r"a\u{202e}b\u{a}"}
    for section in ["#findings", "#map", "#plot"]:
        expect(page.locator(section)).to_contain_text(MARKUP)
    assert "\N{RIGHT-TO-LEFT OVERRIDE}" not in page.locator("main").text_content()
    assert page.locator("img").count() == 0


def test_inspect_lists_the_contents(show, page):
    assert show("inspect", {"small": [1], MARKUP: [0] * 500}) == 0
    sort_by(page, "Size")
    assert page.locator("#table td").all_inner_texts() == [MARKUP, "f32", "[500]", "2 kB", "small", "f32", "[1]", "4 B"]


def test_check_shows_the_damage(show, page):
    assert show("check", safetensors(SOURCE)[:-8]) == 1
    expect(page.locator("h1")).to_have_text("broken")
    expect(page.locator("#findings")).to_contain_text("0.safetensors")
    expect(page.locator("#table")).to_be_hidden()


def test_the_page_follows_the_dark_setting(show, page):
    show("compare", SOURCE, EXPORT)
    for scheme, colour in [("light", "rgb(245, 245, 242)"), ("dark", "rgb(19, 21, 24)")]:
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_the_page_fits_a_phone(show, page):
    source = layered(80, ["a_name_with_no_place_to_break" * 4])
    show("compare", source, nudged(source, dict.fromkeys(source, 1)))
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator("#map")).to_contain_text("the worst of 8 layers")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_worst_comes_first_and_all_that_is_shown_is_found(page, show):
    show("compare", SOURCE, EXPORT)
    assert [it for it in names(page)[:3] if it != "h.5.mlp.weight"] == ["h.10.attn.weight", "h.2.mlp.weight"]
    for shown in page.locator("#table tbody tr", has_text="h.10.attn").locator("td").all_inner_texts():
        page.get_by_role("searchbox").fill(" ".join(shown.split()))
        assert "h.10.attn.weight" in names(page), shown


@pytest.mark.parametrize("figure", ["#map", "#plot"])
def test_a_figure_is_used_by_keyboard(page, show, figure):
    show("compare", SOURCE, EXPORT)
    page.locator(f"{figure} [tabindex='0']").first.focus()
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    assert page.evaluate("document.activeElement.ariaLabel")
    page.keyboard.press("Enter")
    assert 0 < len(names(page)) < 3


def test_a_phone_shows_the_cause(page, show):
    page.set_viewport_size({"width": 360, "height": 700})
    show("compare", SOURCE, EXPORT)
    boxes = [
        cell.bounding_box()
        for cell in page.locator("#table tbody tr", has_text="h.10.attn").locator("td:visible").all()
    ]
    assert len(boxes) > 2
    assert max(box["x"] + box["width"] for box in boxes) <= 360


@pytest.mark.parametrize(("target", "code"), [("model.safetensors", "usage"), ("absent/report.html", "output")])
def test_a_page_that_cannot_be_saved_is_an_error_and_harms_nothing(binary, tmp_path, target, code):
    model = tmp_path / "model.safetensors"
    model.write_bytes(safetensors(SOURCE))
    done = subprocess.run([binary, "check", model, "--json", "--html", tmp_path / target], capture_output=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["findings"][0]["code"]) == (2, "error", code)
    assert model.read_bytes() == safetensors(SOURCE)
