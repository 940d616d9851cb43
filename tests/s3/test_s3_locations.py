import json
import shutil
import subprocess

import pytest

from served import Served

WITHOUT_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_SESSION_TOKEN": ""}


def test_an_object_is_read_about_once_and_pinned(s3, twins):
    report = s3("compare", s3.put("a.bin", twins[0]), s3.put("in a folder/b+ü%20#?.safetensors", twins[1]))
    assert (report["verdict"], report["counts"]["compared"]) == ("identical", 41)
    reads = [request for request in s3.proxy.requests if request.method == "GET"]
    assert all("if-match" in request.headers for request in reads)
    assert 1 <= sum(request.bytes_sent for request in reads) / sum(file.stat().st_size for file in twins) < 1.1


@pytest.mark.parametrize(
    "folder",
    [
        "any-sharding/grid",
        "every-writer/zstd",
        "every-writer/safetensors",
        "every-writer/per-rank",
        "every-writer/hugging-face",
    ],
)
def test_a_distributed_checkpoint_gives_the_same_entries_as_on_disk(s3, cases, folder):
    local = cases / folder
    remote = s3.put("run/step-200", local)
    for export, verdict in (("b.safetensors", "identical"), ("bad.safetensors", "different")):
        here, there = (s3("compare", source, local.parent / export) for source in (local, remote))
        assert (there["verdict"], there["entries"]) == (verdict, here["entries"])
    assert s3("check", remote + "/")["verdict"] == "sound"


@pytest.mark.parametrize(("folder", "said"), [("lost", "__1_0.distcp"), ("cut", "truncated"), ("rotten", "checksum")])
def test_a_damaged_checkpoint_is_broken(s3, cases, folder, said):
    report = s3("check", s3.put("run", cases / "faults" / folder))
    assert report["verdict"] == "broken"
    assert said in report["said"]


def test_opening_a_checkpoint_reads_no_chunk(s3, cases):
    assert s3("inspect", s3.put("run", cases / "any-sharding/grid") + "/")["counts"]["tensors"] == 3
    asked = [request.path.rpartition("/")[2] for request in s3.proxy.requests]
    assert len([name for name in asked if name.endswith(".distcp")]) == 1, "only the file that holds the step"
    assert len(asked) == 3


def test_a_package_with_settings_at_the_top_of_a_bucket_or_below_a_marker(s3, cases, tmp_path):
    package = shutil.copytree(cases / "tied-models/llama-export", tmp_path / "package")
    s3.client.put_object(Bucket=s3.bucket, Key="llama/", Body=b"")
    for remote in (s3.put("llama", package), s3.put("", package).rstrip("/")):
        assert s3("compare", remote, package, "--strict")["verdict"] == "identical"
    config = json.loads((package / "config.json").read_text())
    (package / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert s3("compare", remote, package)["verdict"] == "different"


def test_empty_objects_that_mark_folders(s3, cases):
    local = cases / "training-run/trainer"
    remote = s3.put("run", local)
    for key in ("run", "run/optimizer_0", "empty"):
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"")
    assert s3("compare", remote, local, "--all-files", "--strict")["verdict"] == "identical"
    assert "is empty" in s3("check", f"s3://{s3.bucket}/empty")["said"]


def test_a_doubled_slash_is_no_fault_of_the_model_or_the_network(s3, cases):
    remote = s3.put("run", cases / "any-sharding/rows")
    s3.client.put_object(Bucket=s3.bucket, Key="run//log", Body=b"")
    for address in (remote, f"s3://{s3.bucket}//run", f"s3://{s3.bucket}/../run"):
        report = s3("check", address)
        assert (report["verdict"], report["findings"][0]["code"]) == ("error", "unsupported")
        assert "empty part" in report["said"]


def test_a_wrong_address_is_an_error(s3, twins):
    folder = s3.put("run-1/a.bin", twins[0]).removesuffix("-1/a.bin")
    for address in (folder, folder + "/", "s3://no-such-bucket/a.bin"):
        report = s3("inspect", address)
        assert (report["verdict"], report["findings"][0]["code"]) == ("error", "not-found")
    for address in ("s3://", "s3://{AWS_ACCESS_KEY_ID}:{AWS_SECRET_ACCESS_KEY}@bucket/a.bin".format(**s3.keys)):
        assert "s3://bucket/key" in s3("inspect", address)["said"]


def signed_with(s3):
    """The keys and regions of the requests since the last call."""
    scopes = [it.headers["authorization"].split("Credential=")[1].split("/") for it in s3.proxy.requests]
    s3.proxy.requests.clear()
    return {(scope[0], scope[2]) for scope in scopes}


def test_profiles_give_keys_and_region_unless_the_environment_does(s3, cases):
    address = s3.put("b", cases / "any-sharding/b.safetensors")
    (s3.home / ".aws").mkdir()
    (s3.home / ".aws/config").write_text("[default]\nregion = eu-west-1\n[profile lab]\nregion = ap-south-1\n")
    keys = "[{}]\naws_access_key_id = {}\naws_secret_access_key = " + s3.keys["AWS_SECRET_ACCESS_KEY"] + "\n"
    (s3.home / ".aws/credentials").write_text(keys.format("default", "USUAL") + keys.format("lab", "LAB"))
    for variables, expected in (
        (WITHOUT_KEYS, ("USUAL", "eu-west-1")),
        (WITHOUT_KEYS | {"AWS_PROFILE": "lab"}, ("LAB", "ap-south-1")),
        ({"AWS_PROFILE": "lab", "AWS_REGION": "us-west-2"}, (s3.keys["AWS_ACCESS_KEY_ID"], "us-west-2")),
    ):
        assert s3("check", address, **variables)["verdict"] == "sound"
        assert signed_with(s3) == {expected}
    assert "`other`" in s3("check", address, AWS_PROFILE="other")["said"]


def test_anonymous_access_sends_no_credentials(s3, cases):
    address = s3.put("b", cases / "any-sharding/b.safetensors", ACL="public-read")
    assert s3("check", address, AWS_SKIP_SIGNATURE="true")["verdict"] == "sound"
    assert not any({"authorization", "x-amz-security-token"} & set(it.headers) for it in s3.proxy.requests)


def test_the_web_service_does_not_reach_a_bucket(s3, cases):
    address = s3.put("b", cases / "any-sharding/b.safetensors")
    served = Served(s3.binary, [], s3.environment(HF_ENDPOINT=s3.proxy.url))
    try:
        for source, export in ((address, "acme/net"), ("acme/net", address), (f"hf://{address}", "acme/net")):
            status, answer = served.call(
                "POST", "/api/jobs", {"command": "compare", "source": source, "export": export}
            )
            assert (status, "is not a repository" in answer["error"]) == (400, True)
    finally:
        served.stop()
    assert s3.proxy.requests == []


def test_parts_give_the_entries_of_one_run_and_are_tied_to_the_objects(s3, cases, tmp_path):
    line = "compare", s3.put("run", cases / "any-sharding/grid"), s3.put("b", cases / "any-sharding/bad.safetensors")

    def part(number):
        path = tmp_path / f"{number}.json"
        command = [s3.binary, *line, "--json", "--part", f"{number}/2"]
        path.write_bytes(subprocess.check_output(command, env=s3.environment()))
        return path

    whole, merged = s3(*line), s3("merge", first := part(1), part(2))
    assert (merged["verdict"], merged["entries"]) == ("different", whole["entries"])
    s3.put("b", cases / "any-sharding/b.safetensors")
    assert s3("merge", first, part(2))["verdict"] == "error"
