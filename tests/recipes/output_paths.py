"""What --html, --write-rules and --receipt may replace."""

from pathlib import Path

from kit import case, save_st, step, weights, write_json

# What --write-rules writes for port.safetensors. The first line ends in a hash of the rest.
PROPOSAL = """\
# Written by samemodel, which never replaces this file once it is edited. 4e476425
version = 1

[[rule]]
source = "layers.{n}.{name}"
export = "blocks.{n}.{name}"
"""


def small_pair():
    state = weights()
    save_st(state, "a.safetensors")
    save_st(state, "b.safetensors")
    save_st({name.replace("layers.", "blocks."): value for name, value in state.items()}, "port.safetensors")
    return "compare a.safetensors b.safetensors"


@case
def html_never_replaces_another_page():
    """--html replaces its own earlier report, and neither an input nor somebody's web page."""
    line = small_pair()
    Path("index.html").write_text("<!doctype html>\n<title>Our lab</title>\n<p>Written by hand.</p>\n")
    yield step(f"{line} --html report.html", 0, "identical")
    yield step(f"{line} --html report.html", 0, "identical")
    yield step(f"{line} --html b.safetensors", 2, keeps=["b.safetensors"], codes=["usage"])
    yield step(f"{line} --html index.html", 2, keeps=["index.html"], codes=["output"])


@case
def proposed_rules_never_replace_other_files():
    """--write-rules replaces its own earlier proposal, and neither an input nor rules that were written by hand."""
    small_pair()
    line = "compare a.safetensors port.safetensors"
    Path("project.toml").write_text('[project]\nname = "port"\n')
    Path("mine.toml").write_text(
        "version = 1\n\n# Checked against the paper.\n[[rule]]\n"
        'source = "layers.{n}.bias"\nexport = "blocks.{n}.bias"\n'
    )
    yield step(f"{line} --write-rules found.toml", 1, "different", codes=["proposed-rule"])
    yield step(f"{line} --write-rules found.toml", 1, "different", codes=["proposed-rule"])
    yield step(f"{line} --rules found.toml", 0, "equivalent")
    for path, code in {"port.safetensors": "usage", "project.toml": "output", "mine.toml": "output"}.items():
        yield step(f"{line} --write-rules {path}", [1, 2], keeps=[path], codes=[code])
    yield step(f"{line} --rules mine.toml --write-rules mine.toml", [1, 2], keeps=["mine.toml"], codes=["usage"])


@case
def receipt_never_replaces_other_files():
    """--receipt replaces a receipt and nothing else, and a failed run leaves no earlier pass under its name."""
    line = small_pair()
    write_json(
        "build.json",
        {
            "_type": "https://in-toto.io/Statement/v1",
            "subject": [],
            "predicateType": "urn:example:build:v1",
            "predicate": {},
        },
    )
    for path, code in {"a.safetensors": "usage", "build.json": "output"}.items():
        yield step(f"{line} --receipt {path}", 2, keeps=[path], codes=[code])
    for failing in ("compare a.safetensors nowhere.safetensors", f"{line} --rules nowhere.toml"):
        yield step(f"{line} --receipt receipt.json", 0, "identical")
        yield step("verify receipt.json", 0)
        yield step(f"{failing} --receipt receipt.json", 2, codes=["not-found"])
        yield step("verify receipt.json", [1, 2], codes=["failed-receipt"])


@case
def edited_proposal_is_kept():
    """Once a proposal has been edited it is the user's work, and --write-rules leaves it alone."""
    small_pair()
    line = "compare a.safetensors port.safetensors --write-rules"
    Path("untouched.toml").write_text(PROPOSAL)
    yield step(f"{line} untouched.toml", 1, "different", says=["Rules saved"])
    edits = {"narrowed": PROPOSAL.replace("{name}", "bias"), "annotated": PROPOSAL + "# Checked against the paper.\n"}
    for name, text in edits.items():
        Path(f"{name}.toml").write_text(text)
        yield step(f"{line} {name}.toml", 1, "different", keeps=[f"{name}.toml"], says=["cannot be written"])
