import json
import re

import pytest

import synthetic
from samples import BOTH, CARD_AND_CONFIG, CASES, GOOD, RESHARDED, TAMPERED, files_of, tampered

WEIGHTS = (BOTH / "model.safetensors").read_bytes()
CONVERSION = {"model.safetensors": WEIGHTS}
SHARDS = files_of(RESHARDED / "new")
INDEX = "model.safetensors.index.json"
PIPELINE = CASES / "folders/pipeline-folder"


@pytest.fixture
def single(hub):
    return hub.repositories["acme/single"]


@pytest.fixture
def review(samemodel):
    """Opens a pull request, or takes the number of one, and checks that the closing advice fits the verdict."""

    def review(repository, changes, *options):
        number = changes if isinstance(changes, int) else repository.pull_request(changes)
        report = samemodel("pr", repository.name, number, *options)
        assert report["findings"][-1]["code"] == "merge"
        failure = "No verdict" if report["verdict"] == "error" else "Do not merge"
        assert report.message("merge").startswith("Safe to merge" if report["passed"] else failure)
        return report

    return review


@pytest.mark.parametrize("name", ["acme/single", "acme/sharded"])
def test_good_and_tampered(samemodel, review, hub, name):
    repository = hub.repositories[name]
    good, bad = review(repository, GOOD), review(repository, TAMPERED)
    assert (good["verdict"], good["counts"]["identical"]) == ("identical", 11)
    assert [it["commit"] for it in good["inputs"]] == [repository.refs[ref].id for ref in ("main", "refs/pr/1")]
    assert (bad["verdict"], bad["counts"]["different"]) == ("different", 1)
    assert "Safe to merge" in samemodel.text("pr", name, GOOD).stdout.splitlines()[-1]
    assert "Do not merge" in samemodel.text("pr", name, TAMPERED).stdout.split("\n\n")[-1]


@pytest.mark.parametrize(
    "words",
    [
        "{hub}/acme/single/discussions/2",
        "https://huggingface.co/acme/single/discussions/2/files#top",
        "hf.co/acme/single/discussions/2",
        "{hub}/acme/single 2",
        "hf://acme/single@refs/pr/2",
    ],
)
def test_each_way_to_name_one(samemodel, hub, words):
    assert samemodel("pr", *words.format(hub=hub.url).split())["verdict"] == "different"


@pytest.mark.parametrize(
    ("path", "content", "code"),
    [
        ("config.json", '{"hidden_size": 9}', "changed-file"),
        ("config.json", None, "changed-file"),
        ("modeling.py", "import os", "changed-file"),
        ("docs/README.md.py", "import os", "changed-file"),
        ("adapter_model.bin", WEIGHTS, "changed-file"),
        ("pytorch_model.bin", b"other", "changed-file"),
        ("pytorch_model.bin", None, "changed-file"),
        ("adapter_model.safetensors", WEIGHTS, "no-source"),
        ("model.fp16.safetensors", WEIGHTS, "no-source"),
        ("extra/model.safetensors", WEIGHTS, "no-source"),
        ("model-00001-of-00001.safetensors", WEIGHTS, "unchecked-file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_any_other_change_is_different(review, single, path, content, code):
    report = review(single, CONVERSION | {path: content})
    assert (report["verdict"], report["counts"]["identical"]) == ("different", 11)
    assert path in report.message(code)


def test_a_changed_card_is_a_note(review, single):
    report = review(single, CONVERSION | {"README.md": "# New", ".gitattributes": "*.safetensors filter=lfs"})
    assert report["verdict"] == "identical"
    assert "changes README.md" in report.message("changed-file")
    assert "adds .gitattributes" in report.message("changed-file")


@pytest.mark.parametrize(("number", "verdict"), [(GOOD, "identical"), (TAMPERED, "different")])
def test_a_merged_pull_request_whose_reference_is_gone(review, single, number, verdict):
    single.squash(number)
    assert review(single, number)["verdict"] == verdict


def test_a_tensor_that_differs_names_its_shard(review, hub):
    report = review(hub.repositories["acme/sharded"], TAMPERED)
    (entry,) = (it for it in report["entries"] if it["status"] == "different")
    assert entry["shard"].endswith(json.loads((RESHARDED / "bad" / INDEX).read_text())["weight_map"][entry["export"]])


@pytest.mark.parametrize("name", ["acme/absent", "acme/gated"])
def test_an_error_is_no_advice_on_merging(samemodel, hub, name):
    hub.add("acme/gated", {"pytorch_model.bin": BOTH / "pytorch_model.bin"}, "gated").pull_request(CONVERSION)
    done = samemodel.text("pr", name, 1, "--markdown")
    assert (done.returncode, "No verdict" in done.stdout, "not merge" in done.stdout) == (2, True, False)


def test_converting_nothing_never_passes(review, single):
    assert "nothing-converted" in review(single, {"README.md": "# New"}).codes
    assert review(single, {})["verdict"] == "error"
    assert not review(single, GOOD, "--ignore", "*")["passed"]


def test_a_changed_prefix_is_different(review, hub, tmp_path):
    source = synthetic.write_bin(tmp_path / "a", {"module.fc.weight": (2, 2)})
    export = synthetic.write_safetensors(tmp_path / "b", {"module.fc.weight": (2, 2)}).read_bytes()
    repository = hub.add("acme/prefix", {"pytorch_model.bin": source})
    assert review(repository, {"model.safetensors": export})["passed"]
    renamed = export.replace(b'"module.fc.weight"', b'"fc.weight"       ')
    assert review(repository, {"model.safetensors": renamed})["verdict"] == "different"


@pytest.mark.parametrize(
    ("case", "verdict"), [("tied-weight-dropped", "different"), ("declared-in-metadata", "equivalent")]
)
def test_with_no_known_loader_a_dropped_tie_must_be_declared(review, hub, case, verdict):
    repository = hub.add("acme/tied", {"pytorch_model.bin": CASES / "ties" / case / "a.pt"})
    assert review(repository, {"model.safetensors": CASES / "ties" / case / "b.safetensors"})["verdict"] == verdict


def test_every_file_that_a_loader_could_pick_is_compared(review, hub):
    report = review(hub.repositories["acme/sharded"], SHARDS | CONVERSION)
    assert (report["verdict"], report["counts"]["compared"]) == ("different", 22)


def test_shards_need_their_index_and_each_other(review, hub):
    sharded = hub.repositories["acme/sharded"]
    assert not review(sharded, SHARDS | {INDEX: None})["passed"]
    assert review(sharded, SHARDS | {"model-00002-of-00002.safetensors": None})["verdict"] == "broken"


def test_a_pickle_is_no_conversion_under_any_name(review, hub, single):
    assert "not-safetensors" in review(single, {"model.safetensors": BOTH / "pytorch_model.bin"}).codes
    old_index = RESHARDED / "old/pytorch_model.bin.index.json"
    assert "not-safetensors" in review(hub.repositories["acme/sharded"], {INDEX: old_index}).codes


def test_replacing_one_shard_checks_the_whole_set(review, hub):
    repository = hub.add("acme/both", files_of(RESHARDED / "old") | files_of(RESHARDED / "bad"))
    shard = "model-00001-of-00002.safetensors"
    repair = review(repository, {shard: SHARDS[shard]})
    assert (repair["verdict"], repair["counts"]["identical"]) == ("different", 11)
    assert "replaces-weights" in repair.codes
    assert review(repository, {shard: tampered(SHARDS[shard])})["counts"]["different"] == 1


def test_resharding_existing_safetensors_is_safe(review, hub):
    shards = {name.replace("00002.", "00009."): data for name, data in SHARDS.items()}
    shards[INDEX] = SHARDS[INDEX].replace(b"00002.", b"00009.")
    repository = hub.add("acme/again", files_of(RESHARDED / "old") | shards)
    assert review(repository, dict.fromkeys(shards) | SHARDS)["verdict"] == "identical"


def test_an_index_claims_only_its_own_shards_and_sets_no_dtype(review, hub):
    sharded, shard = hub.repositories["acme/sharded"], "model-00001-of-00002.safetensors"
    index = SHARDS[INDEX].replace(shard.encode(), b"logo.png")
    assert "foreign-shard" in review(sharded, SHARDS | {shard: None, "logo.png": SHARDS[shard], INDEX: index}).codes
    casting = json.dumps(json.loads(SHARDS[INDEX]) | {"metadata": {"dtype": "bfloat16"}})
    assert review(sharded, SHARDS | {INDEX: casting})["verdict"] == "different"


def test_no_weight_set_is_chosen_by_its_values(review, hub):
    case = CASES / "lookalikes/average-inside-the-state-dict"
    repository = hub.add("acme/ema", {"pytorch_model.bin": case / "a.pt"})
    assert review(repository, {"model.safetensors": case / "c.safetensors"})["verdict"] == "different"


def test_a_head_that_the_loader_leaves_untied_must_stay(review, hub):
    case = CASES / "ties/tie-switched-off"
    repository = hub.add("acme/llama", {"pytorch_model.bin": case / "a.pt", "config.json": '{"model_type": "llama"}'})
    assert review(repository, {"model.safetensors": case / "export/model.safetensors"})["counts"]["missing"] == 1


def test_every_component_and_variant_is_compared(review, hub):
    old, new = files_of(PIPELINE / "old"), files_of(PIPELINE / "new")
    variant = "vae/diffusion_pytorch_model.fp16"
    repository = hub.add("acme/pipeline", old | {f"{variant}.bin": old["vae/diffusion_pytorch_model.bin"]})
    changes = {path: data for path, data in new.items() if "fp16" not in path}
    changes[f"{variant}.safetensors"] = new["vae/diffusion_pytorch_model.safetensors"]
    good = review(repository, changes)
    assert (good["verdict"], len({entry["export"] for entry in good["entries"]})) == ("identical", 33)
    for path in [path for path in changes if path.endswith(".safetensors")]:
        assert review(repository, changes | {path: tampered(changes[path])})["counts"]["different"] == 1


def test_later_commits_on_the_base_are_not_blamed_on_it(review, hub, single):
    hub.page_size = 2
    for size in range(5):
        single.commit({"config.json": json.dumps({"hidden_size": size})})
    report = review(single, GOOD)
    assert (report["verdict"], report["inputs"][0]["commit"]) == ("identical", single.refs["main"].id)
    assert "config.json" in report.message("base-moved")


def test_weights_that_were_retrained_since_are_different(review, single):
    single.commit({"pytorch_model.bin": CASES / "folders/same-name-in-two-files/a.pt"})
    assert review(single, GOOD)["verdict"] == "different"


def test_a_conflict_is_different(review, single):
    single.commit({"model.safetensors": tampered(WEIGHTS)})
    assert "conflict" in review(single, GOOD).codes


def test_the_base_need_not_be_main(review, hub):
    repository = hub.add("acme/branches", CARD_AND_CONFIG)
    repository.commit({"weights.pt": BOTH / "pytorch_model.bin"}, "release/v2")
    assert review(repository, repository.pull_request({"weights.safetensors": WEIGHTS}, "release/v2"))["passed"]


def test_a_merged_one_is_judged_as_it_was(review, single):
    single.merge(TAMPERED)
    report = review(single, TAMPERED)
    assert (report["counts"]["different"], "merged" in report.message("status")) == (1, True)


def test_the_advice_follows_the_gate(review, single):
    report = review(single, GOOD, "--strict", "--ignore", "no.such.name")
    assert (report["verdict"], report["passed"]) == ("identical", False)


def test_markdown_keeps_names_as_text(samemodel, single):
    number = single.pull_request({"model.safetensors": tampered(WEIGHTS), "<img src=x>`|\n# @all.py": ""})
    done = samemodel.text("pr", "acme/single", number, "--markdown")
    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "### Do not merge")
    prose = re.sub(r"(`+) .*? \1(?!`)", "", done.stdout)
    assert "@all" in done.stdout
    assert "@all" not in prose
    assert "<img" not in prose
