"""What a part says of itself, and what `merge` refuses."""

import json
import os
import shutil
import subprocess

import pytest

from arrays import lopsided, noise, save


@pytest.fixture
def small(cluster):
    model = {f"layers.{n}.weight": noise(4, 4, seed=n) for n in range(3)}
    return save(cluster.folder / "a", model), save(cluster.folder / "b", model)


@pytest.fixture
def large(cluster):
    return [save(cluster.folder / side / "model.safetensors", lopsided()) for side in ("source", "export")]


def flip_a_bit(path, keep_date):
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-len(data) // 7] ^= 1
    path.write_bytes(data)
    if keep_date:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_part_is_no_verdict_on_the_model(cluster, small):
    flip_a_bit(small[1], keep_date=False)
    report = cluster("compare", *small, "--part", "1/1")
    assert (report["verdict"], report["entries"], report["counts"]["compared"]) == ("sound", [], 0)
    assert "no verdict on the model. It found 1 tensor at fault" in report["findings"][0]["message"]
    for style in ([], ["--markdown"]):
        text = subprocess.check_output([cluster.binary, "compare", *small, "--part", "1/1", *style], text=True)
        assert "no verdict on the model" in text
        assert "no fault" not in text


def test_a_part_meets_no_requirement_but_hands_it_on(cluster, small):
    parts = [cluster.part(number, 2, *small, "--require", "equivalent") for number in (1, 2)]
    assert not any(json.loads(part.read_text())["passed"] for part in parts)
    assert cluster("merge", *parts)["passed"]


def test_a_part_yields_no_receipt_that_holds(cluster, small):
    cluster("compare", *small, "--receipt", "receipt.json")
    assert cluster("verify", "receipt.json", small[1])["passed"]
    assert cluster("compare", *small, "--part", "1/1", "--receipt", "receipt.json")["verdict"] == "error"
    assert not cluster("verify", "receipt.json", small[1])["passed"]


def test_merge_has_gates_of_its_own(cluster, small):
    renamed = save(cluster.folder / "c", {f"model.layers.{n}.weight": noise(4, 4, seed=n) for n in range(3)})
    parts = [cluster.part(number, 2, small[0], renamed, "--ignore", "nothing") for number in (1, 2)]
    gates = [], ["--require", "equivalent"], ["--require", "identical"], ["--strict"]
    assert [cluster("merge", *parts, *gate)["passed"] for gate in gates] == [True, True, False, False]


@pytest.mark.parametrize(
    ("part", "says"),
    [("0/4", "1/4 to 4/4"), ("5/4", "1/4 to 4/4"), ("1/0", "N must be"), ("2", "such as 1/4"), ("/4", "such as 1/4")],
)
def test_a_part_that_does_not_exist(cluster, small, part, says):
    report = cluster("compare", *small, "--part", part)
    assert report["verdict"] == "error"
    assert says in report["findings"][0]["message"]


def test_merge_needs_no_model(cluster, small):
    parts = [cluster.part(number, 2, *small) for number in (1, 2)]
    for file in small:
        file.unlink()
    assert cluster("merge", *parts)["verdict"] == "identical"


def test_parts_that_are_missing_or_repeated(cluster, small):
    one, two, three = (cluster.part(number, 3, *small) for number in (1, 2, 3))
    assert "part-missing: There is no verdict with 1 part missing: 2/3" in cluster.refusal(one, three)
    assert "Part 1/3 is repeated" in cluster.refusal(one, two, three, shutil.copy(one, cluster.folder / "again"))
    assert "Part 1/3 is repeated" in cluster.refusal(one, one, three)
    assert "they are 1/3 and 2/2" in cluster.refusal(one, cluster.part(2, 2, *small), three)


@pytest.mark.parametrize(
    "option",
    ["--atol=1", "--allow-cast", "--ignore=x", "--rename=x=y", "--weights-only", "--strict", "--require=identical"],
)
def test_parts_with_other_options(cluster, small, option):
    refusal = cluster.refusal(cluster.part(1, 2, *small), cluster.part(2, 2, *small, option))
    assert option.split("=")[0] in refusal.split("options differ in")[1]


def test_a_part_that_failed(cluster, small):
    refusal = cluster.refusal(cluster.part(1, 2, *small), cluster.part(2, 2, small[0], "absent"))
    assert "Part 2/2 failed" in refusal
    assert "absent does not exist" in refusal


DAMAGE = {
    "empty": (lambda text: "", "it is empty"),
    "cut short": (lambda text: text[:-20], "cut short"),
    "twice": (lambda text: text + text, "holds more"),
    "a status": (lambda text: text.replace('"status": "identical"', '"status": "close"'), "changed after"),
    "its number": (lambda text: text.replace('"number": 2', '"number": 1'), "changed after"),
    "a field": (lambda text: text.replace('"stands_alone"', '"other"'), "stands_alone"),
    "the format": (lambda text: text.replace('"format": 2', '"format": 3'), "part format 3"),
    "the tool": (lambda text: text.replace('"samemodel": "', '"samemodel": "9'), "with one version"),
    "a list": (lambda text: "[1]", "not the report of a part"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_part_that_is_damaged_or_of_another_version(cluster, small, damage):
    (spoil, says), one, two = DAMAGE[damage], cluster.part(1, 2, *small), cluster.part(2, 2, *small)
    two.write_text(spoil(two.read_text()))
    assert says in cluster.refusal(one, two)


def test_the_report_of_a_whole_run_is_no_part(cluster, small):
    whole = cluster.folder / "whole.json"
    whole.write_text(json.dumps(cluster("compare", *small)))
    assert "not-a-part" in cluster.refusal(whole)


def test_a_part_that_another_program_wrote_out_again(cluster, small):
    flip_a_bit(small[1], keep_date=False)
    part = cluster.part(1, 1, *small)
    expected = cluster("merge", part)
    part.write_text(json.dumps(json.loads(part.read_text()), indent=2, sort_keys=True), "utf-16", newline="\r\n")
    assert cluster("merge", part) == expected


@pytest.mark.parametrize("keep_date", [False, True])
@pytest.mark.parametrize("size", ["small", "large"])
def test_a_model_that_was_replaced_between_parts(cluster, request, size, keep_date):
    files = request.getfixturevalue(size)
    two = cluster.part(2, 2, *files)
    flip_a_bit(files[1], keep_date)
    assert "other inputs" in cluster.refusal(cluster.part(1, 2, *files), two)


def test_sides_that_changed_places(cluster, small):
    flip_a_bit(small[1], keep_date=False)
    assert "other inputs" in cluster.refusal(cluster.part(1, 2, *small), cluster.part(2, 2, *reversed(small)))


def test_settings_that_changed_between_parts(cluster, large):
    folders = [file.parent for file in large]
    for folder in folders:
        (folder / "config.json").write_text('{"rope_theta": 10000}')
    one = cluster.part(1, 2, *folders)
    (folders[1] / "config.json").write_text('{"rope_theta": 20000}')
    assert "config.json changed" in cluster.refusal(one, cluster.part(2, 2, *folders))


def test_the_same_files_at_another_path(cluster, large):
    (cluster.folder / "mount").symlink_to(large[0].parent)
    os.link(large[1], cluster.folder / "link")  # As under another mount point, only its number is the same.
    parts = cluster.part(1, 2, *large), cluster.part(2, 2, "mount/model.safetensors", "link")
    assert cluster("merge", *parts)["verdict"] == "identical"


def test_a_nearly_equal_model_from_the_same_archive(cluster, large):
    other = cluster.folder / "other"
    shutil.copy2(large[1], other)
    flip_a_bit(other, keep_date=True)
    assert "other inputs" in cluster.refusal(cluster.part(1, 2, large[0], other), cluster.part(2, 2, *large))


def test_a_large_copy_with_a_new_date_could_be_anything(cluster, large):
    copy = shutil.copy(large[1], cluster.folder / "copy")
    assert "cp -p" in cluster.refusal(cluster.part(1, 2, *large), cluster.part(2, 2, large[0], copy))


def test_a_small_copy_is_known_by_its_content(cluster, small):
    copy = shutil.copy(small[1], cluster.folder / "copy")
    assert cluster("merge", cluster.part(1, 2, *small), cluster.part(2, 2, small[0], copy))["verdict"] == "identical"


def test_another_model_with_the_same_date(cluster, large):
    other = save(cluster.folder / "other", {name: -tensor for name, tensor in lopsided().items()})
    shutil.copystat(large[1], other)
    assert "other inputs" in cluster.refusal(cluster.part(1, 2, *large), cluster.part(2, 2, large[0], other))
