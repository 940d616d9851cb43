"""Parts give the report of one run, and share its reading. tests/cases holds small models to the first of these."""

import numpy as np
import pytest

import synthetic
from arrays import lopsided, noise, save

EMBEDDING = "embed_tokens.weight"
MOST_READ = 1.1


def changed(tensor, *places, to=9.0):
    tensor = tensor.copy()
    for place in places:
        tensor[place] = to
    return tensor


def pair(cluster, source, export, **metadata):
    return save(cluster.folder / "a", source), save(cluster.folder / "b", export, **metadata)


def entry(report, name):
    return next(entry for entry in report["entries"] if name in (entry["source"], entry["export"]))


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_one_large_tensor_is_shared_evenly(cluster, count):
    report, reads = cluster.agreed(count, *pair(cluster, lopsided(), lopsided()))
    assert report["verdict"] == "identical"
    assert sum(reads) <= MOST_READ
    assert max(reads) <= 1.2 / count


def test_more_parts_than_tiles(cluster):
    model = {"weight": noise(300, 300)}
    report, _ = cluster.agreed(11, *pair(cluster, model, {"weight": changed(model["weight"], (299, 299))}))
    assert entry(report, "weight")["stats"]["first_index"] == [299, 299]


def test_a_cast_is_shared_evenly(cluster):
    narrow = {name: tensor.astype(np.float16) for name, tensor in lopsided().items()}
    report, reads = cluster.agreed(4, *pair(cluster, lopsided(), narrow), "--allow-cast")
    assert report["verdict"] == "close"
    assert max(reads) <= MOST_READ / 4


FAULTS = {
    "first element": (lambda it: changed(it, (0, 0)), "few-elements"),
    "last element": (lambda it: changed(it, (-1, -1)), "few-elements"),
    "in every part": (lambda it: changed(it, (slice(5, None, 100), 7)), "few-elements"),
    "one NaN": (lambda it: changed(it, (1500, 3), to=np.nan), "non-finite"),
    "zeros across parts": (lambda it: changed(it, slice(400, 1900), to=0), "zeroed"),
    "scaled": (lambda it: it * 2, "scaled"),
    "drift": (lambda it: it + noise(*it.shape, seed=1) / 100, "drift"),
    "rows moved between parts": (lambda it: it[::-1], "reordered"),
    "rounded": (lambda it: it.astype(np.float16), "rounded"),
    "padded": (lambda it: np.concatenate([it, it[:5]]), "padded"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_shared_tensor_gets_the_cause_and_figures_of_one_run(cluster, fault):
    (spoil, cause), model = FAULTS[fault], lopsided()
    report, reads = cluster.agreed(4, *pair(cluster, model, model | {EMBEDDING: spoil(model[EMBEDDING])}))
    assert entry(report, EMBEDDING)["cause"] == cause
    assert sum(reads) <= 1.25


def test_no_element_is_lost_between_two_parts(cluster):
    source = noise(5, 32768)  # Each row is a tile.
    for row, column in np.ndindex(5, 2):
        export = changed(source, (row, -column))
        report, _ = cluster.agreed(3, *pair(cluster, {"weight": source}, {"weight": export}))
        assert report["verdict"] == "different"


def test_the_weakest_pass_of_any_part_stands(cluster):
    source = changed(noise(2000, 1000), (1000, 0), to=0.0)
    report, _ = cluster.agreed(3, *pair(cluster, {"w": source}, {"w": changed(source, (1000, 0), to=-0.0)}))
    assert report["verdict"] == "equivalent"
    report, _ = cluster.agreed(3, *pair(cluster, {"w": source}, {"w": changed(source, (1000, 0), to=0.5)}), "--atol=1")
    assert (report["verdict"], entry(report, "w")["stats"]["mean_abs"]) == ("close", 0.5 / source.size)


def test_the_proof_of_a_tie_is_shared(cluster):
    model = lopsided()
    tied = model | {"lm_head.weight": model[EMBEDDING]}
    report, reads = cluster.agreed(4, *pair(cluster, tied, model, **{"lm_head.weight": EMBEDDING}))
    assert entry(report, "lm_head.weight")["via"] == ["tie"]
    assert max(reads) <= MOST_READ / 4


@pytest.mark.parametrize("row", [0, 574, 575, 1200, 2299])
def test_a_tie_that_fails_in_one_element_is_no_tie(cluster, row):
    model = lopsided()
    untied = model | {"lm_head.weight": changed(model[EMBEDDING], (row, 999))}
    report, _ = cluster.agreed(4, *pair(cluster, untied, model, **{"lm_head.weight": EMBEDDING}))
    assert entry(report, "lm_head.weight")["status"] == "missing"


def test_tensors_that_changed_places_between_parts(cluster):
    model = {f"layers.{n}.weight": noise(200, 200, seed=n) for n in range(6)}
    swapped = model | {"layers.0.weight": model["layers.5.weight"], "layers.5.weight": model["layers.0.weight"]}
    report, _ = cluster.agreed(3, *pair(cluster, model, swapped))
    assert [entry.get("cause") for entry in report["entries"]] == ["swapped", None, None, None, None, "swapped"]


def test_one_rule_is_proposed_for_transposed_tensors_of_all_parts(cluster):
    model = {f"layers.{n}.weight": noise(300, 300, seed=n) for n in range(6)}
    files = pair(cluster, model, {name: tensor.T for name, tensor in model.items()})
    assert "layers.{n}.weight" in cluster.agreed(4, *files)[0]["proposed_rules"]
    cluster("merge", *cluster.folder.glob("part-*"), "--write-rules", "rules.toml")
    assert cluster.agreed(4, *files, "--rules", "rules.toml")[0]["verdict"] == "equivalent"


def test_rules_are_searched_for_only_once(cluster):
    renamed = {name.replace("weight", "kernel"): tensor for name, tensor in lopsided().items()}
    report, reads = cluster.agreed(4, *pair(cluster, lopsided(), renamed))
    assert "kernel" in report["proposed_rules"]
    assert sum(reads) <= MOST_READ


def test_a_rotten_record_in_a_shared_tensor_is_broken(cluster):
    shapes = {"embedding": (2000, 1000)}
    source = synthetic.write_bin(cluster.folder / "a", shapes)
    rotten = bytearray(source.read_bytes())
    rotten[6_000_000] ^= 1
    source.write_bytes(rotten)
    report, _ = cluster.agreed(3, source, synthetic.write_safetensors(cluster.folder / "b", shapes))
    assert (report["verdict"], report["findings"][0]["code"]) == ("broken", "checksum")


def test_a_model_on_the_hub(cluster, hub):
    model = lopsided()
    source, export = pair(cluster, model, model | {EMBEDDING: changed(model[EMBEDDING], (2000, 1))})
    hub.add("acme/lopsided", {"model.safetensors": source})
    cluster.environment = hub.environment(cluster.folder / "home")
    assert cluster.agreed(3, "hf://acme/lopsided", export)[0]["counts"]["different"] == 1
