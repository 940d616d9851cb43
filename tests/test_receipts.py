"""Receipts that travel, releases that change, and receipts that were edited or cut."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from samples import RESHARDED, tampered

RECEIPT = "release/receipt.json"
BESIDE = {
    "config.json": '{"hidden_size": 8}',
    "vocab.txt": "a\nb\n",
    "modeling.py": "pass\n",
    "labels/names.csv": "cat\n",
    "README.md": "# A model\n",
}


@pytest.fixture
def run(binary, tmp_path):
    def run(*args, cwd="."):
        done = subprocess.run([binary, *map(str, args), "--json"], cwd=tmp_path / cwd, capture_output=True)
        report = json.loads(done.stdout)
        return done.returncode, " ".join(finding["message"] for finding in report["findings"])

    return run


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def release(run, tmp_path):
    """A folder that holds its own receipt, which was made with absolute paths."""
    source, release = tmp_path / "source", tmp_path / "release"
    for folder, weights in [(source, "old"), (release, "new")]:
        shutil.copytree(RESHARDED / weights, folder)
        for name, text in BESIDE.items():
            write(folder / name, text)
    assert run("compare", source, release, "--receipt", tmp_path / RECEIPT)[0] == 0
    return release


def edit(release, change):
    statement = json.loads((release / "receipt.json").read_text())
    change(statement)
    (release / "receipt.json").write_text(json.dumps(statement))


def test_a_receipt_of_version_1_still_opens(run):
    """Never write this fixture again: it stands for the receipts that users hold."""
    folder = Path(__file__).parent / "receipts/v1"
    assert run("verify", folder / "receipt.json", "--strict")[0] == 0
    assert run("verify", folder / "receipt.json", folder / "release", "--strict")[0] == 0
    assert run("verify", folder / "failed.json")[0] == 1


def test_the_subject_is_every_file_of_the_export(release, tmp_path):
    text = (release / "receipt.json").read_text()
    files = [path for path in release.rglob("*") if path.is_file() and path.name != "receipt.json"]
    expected = {path.relative_to(release).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    assert {it["name"]: it["digest"]["sha256"] for it in json.loads(text)["subject"]} == expected
    assert tmp_path.name not in text


def test_from_any_folder_and_after_a_second_run(run, release):
    assert run("compare", "../source", ".", "--receipt", "receipt.json", cwd="release")[0] == 0
    for cwd, path in [(".", RECEIPT), ("release", "receipt.json"), ("release/labels", "../receipt.json")]:
        assert run("verify", path, "--strict", cwd=cwd)[0] == 0


def test_a_release_travels_without_its_source(run, release, tmp_path):
    shutil.copytree(release, tmp_path / "far/away")
    shutil.rmtree(release)
    status, said = run("verify", "far/away/receipt.json")
    assert (status, "source is no longer at" in said) == (0, True)
    assert run("verify", "far/away/receipt.json", "--strict")[0] == 1


def test_a_receipt_without_its_export_fails(run, release, tmp_path):
    write(tmp_path / "alone/receipt.json", (release / "receipt.json").read_text())
    assert run("verify", "alone/receipt.json")[0] == 1
    assert run("verify", "alone/receipt.json", release)[0] == 0


def test_links_are_kept_unless_they_would_mislead(run, release, tmp_path):
    (tmp_path / "deep/down").mkdir(parents=True)
    (tmp_path / "short").symlink_to("deep/down")
    (tmp_path / "latest").symlink_to("release")
    for receipt, folder in [("r.json", "latest"), ("short/r.json", "../../release")]:
        assert run("check", "latest", "--receipt", receipt)[0] == 0
        assert json.loads((tmp_path / receipt).read_text())["predicate"]["models"][0]["folder"] == folder
        assert run("verify", receipt, "--strict")[0] == 0


@pytest.mark.parametrize("model", [[], ["release"]])
def test_each_change_is_named(run, release, model):
    added = ["adapter_config.json", "tokenizer.json", "sub/helper.py", "pytorch_model.bin"]
    for name in added:
        write(release / name, "{}")
    write(release / "config.json", '{"hidden_size": 9}')
    write(release / "labels/names.csv", "dog\n")
    write(release / "modeling.py", "raise\n")
    (release / "vocab.txt").unlink()
    status, said = run("verify", RECEIPT, *model)
    changed = [f"{name} has changed" for name in ("config.json", "names.csv", "modeling.py")]
    assert status == 1
    assert [
        it for it in [*changed, "vocab.txt is missing", *(f"{it} was added" for it in added)] if it not in said
    ] == []


@pytest.mark.parametrize("folder", ["source", "release"])
def test_one_bit_on_either_side(run, release, folder):
    shard = min((release.parent / folder).glob("*-00001-*"))
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    status, said = run("verify", RECEIPT)
    assert (status, f"{shard.name} has changed" in said) == (1, True)


def test_a_copy_in_another_format_needs_its_settings(run, release):
    assert run("verify", RECEIPT, "source", "--strict")[0] == 0
    assert run("verify", RECEIPT, RESHARDED / "new")[0] == 1
    shard = min(release.glob("*.safetensors"))
    shard.write_bytes(tampered(shard.read_bytes()))
    assert run("verify", RECEIPT, "release")[0] == 1


def test_documents_and_signatures_may_change(run, release):
    for name in ("README.md", "LICENSE", "receipt.sigstore.json", ".gitattributes", "__pycache__/modeling.pyc"):
        write(release / name, "new")
    assert run("verify", RECEIPT, "--strict")[0] == 0
    # With no known loader, the model's own code may read a file of any other name.
    write(release / "results.json", "{}")
    assert run("verify", RECEIPT)[0] == 1


@pytest.mark.parametrize("option", ["--receipt", "--html"])
@pytest.mark.parametrize("failure", ["full disk", "link", "wrong call"])
def test_no_earlier_pass_outlives_a_failed_run(binary, release, tmp_path, option, failure):
    def call(*words, limit="unlimited"):
        command = [
            "sh",
            "-c",
            f'ulimit -f {limit}; exec "$@"',
            "sh",
            binary,
            "compare",
            "source",
            *words,
            option,
            "out",
        ]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode

    if failure == "link":
        (tmp_path / "out").symlink_to("target")
    assert call("release") == 0
    earlier = (tmp_path / "out").read_bytes()
    words = {"full disk": ["release"], "link": ["absent"], "wrong call": ["release", "--atol", "small"]}[failure]
    assert call(*words, limit=1 if failure == "full disk" else "unlimited") == 2
    assert earlier not in [file.read_bytes() for file in tmp_path.iterdir() if file.is_file()]
    assert (tmp_path / "out").is_symlink() == (failure == "link")
    assert list(tmp_path.glob(".tmp*")) == []


@pytest.mark.parametrize(
    "check", [[RESHARDED / "bad"], ["release", "--strict", "--ignore", "nothing"]], ids=["different", "strict"]
)
def test_a_failure_edited_into_a_pass(run, release, check):
    assert run("compare", "source", *check, "--receipt", RECEIPT)[0] == 1
    for fields in ({"passed": True}, {"verdict": "identical"}):
        edit(release, lambda statement, fields=fields: statement["predicate"].update(fields))
        status, said = run("verify", RECEIPT)
        assert (status, "contradicts itself" in said) == (1, True)


def export(statement):
    return statement["predicate"]["models"][1]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda it: it.update(predicateType="urn:samemodel:receipt:v2"), 2, "newer samemodel"),
        (lambda it: it.update(predicateType="https://slsa.dev/provenance/v1"), 2, "not a receipt"),
        (lambda it: it["predicate"].pop("passed"), 2, "not a whole receipt"),
        (lambda it: it["predicate"].update(verdict="sound"), 1, "no pass"),
        (lambda it: (it["predicate"].update(models=[]), it.update(subject=[])), 1, "names no model"),
        (lambda it: export(it)["files"].pop(), 1, "subject"),
        (lambda it: export(it)["files"][0].update(path="../source/README.md"), 2, "no receipt may hold"),
        (lambda it: export(it).update(folder="/absent"), 2, "no receipt may hold"),
        (lambda it: (export(it).update(later=1), export(it)["files"][0].update(kind="later")), 0, "identical"),
    ],
)
def test_edited_receipts(run, release, change, status, words):
    edit(release, change)
    found, said = run("verify", RECEIPT)
    assert (found, words in said) == (status, True), said


def test_a_cut_receipt_gives_no_verdict(run, release):
    data = (release / "receipt.json").read_bytes()
    for length in (0, 1, len(data) // 2, len(data) - 2):
        (release / "receipt.json").write_bytes(data[:length])
        assert run("verify", RECEIPT)[0] == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_receipt_as_windows_saves_it(run, release, encoding):
    receipt = release / "receipt.json"
    receipt.write_text(json.dumps(json.loads(receipt.read_text()), indent=4, sort_keys=True), encoding, newline="\r\n")
    assert run("verify", RECEIPT, "--strict")[0] == 0
