"""A store that misbehaves gives a retry or `error`, and never a verdict on bytes that were not the model's."""

import itertools

import pytest

LARGE = 1 << 20


@pytest.fixture
def compare(s3, twins):
    address = s3.put("b.safetensors", twins[1])
    return lambda **variables: s3("compare", twins[0], address, **variables)


def spoil(s3, fault, is_due):
    """Set the fields `fault` on the requests that `is_due` picks, and return the list that collects those."""
    spoilt = []

    def tamper(request):
        if is_due(request):
            vars(request).update(fault)
            spoilt.append(request)

    s3.proxy.tamper = tamper
    return spoilt


FAULTS = {
    "throttled": {"answer": (503, "SlowDown")},
    "too-many": {"answer": (429, "TooManyRequests")},
    "failing": {"answer": (500, "InternalError")},
    "hung-up": {"hangs_up": True},
    "no-body": {"share_sent": 0},
}


@pytest.mark.parametrize("fault", [*FAULTS.values(), {"share_sent": 0.4}], ids=[*FAULTS, "cut"])
def test_a_passing_fault_is_retried(s3, compare, fault):
    turns = itertools.cycle([True, False])
    spoilt = spoil(s3, fault, lambda _: next(turns))
    assert compare()["verdict"] == "identical"
    assert len(spoilt) > 2


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_lasting_fault_is_an_error(s3, compare, fault):
    spoil(s3, fault, lambda request: request.length > LARGE)
    report = compare(AWS_MAX_ATTEMPTS="2")
    assert (report["verdict"], [finding["code"] for finding in report["findings"]]) == ("error", ["network"])
    assert fault.get("answer", (0, "no usable answer"))[1] in report["said"]


def test_answers_that_keep_breaking_but_get_somewhere_are_continued(s3, compare):
    spoilt = spoil(s3, {"share_sent": 0.5}, lambda request: request.length > LARGE)
    assert compare(AWS_MAX_ATTEMPTS="1")["verdict"] == "identical"
    assert len(spoilt) > 4


@pytest.mark.parametrize("honours_conditions", [True, False])
@pytest.mark.parametrize("when", ["between answers", "within an answer"])
@pytest.mark.parametrize("change", ["replaced", "shortened", "deleted"])
def test_an_object_that_changes_midway_is_an_error(s3, twins, change, when, honours_conditions):
    """The object starts out wrong at its end and is mended, so a reader that is not pinned would pass it."""
    right = twins[1].read_bytes()
    place = {"Bucket": s3.bucket, "Key": "b"}
    s3.client.put_object(**place, Body=right[:-1] + b"\x01")
    large = itertools.count(1)

    def tamper(request):
        turn = next(large) if request.length > LARGE else 0
        if when == "within an answer" and turn in (1, 2):
            request.share_sent = 0.5
        if turn == (1 if when == "between answers" else 3):
            if change == "deleted":
                s3.client.delete_object(**place)
            else:
                s3.client.put_object(**place, Body=right if change == "replaced" else right[:LARGE])
        if not honours_conditions:
            request.headers.pop("if-match", None)

    s3.proxy.tamper = tamper
    report = s3("compare", twins[0], f"s3://{s3.bucket}/b")
    assert (report["verdict"], [finding["code"] for finding in report["findings"]]) == ("error", ["changed"])


@pytest.mark.parametrize("folder", ["any-sharding/rows", "every-writer/zstd"])
def test_a_rank_that_cannot_be_fetched_is_not_called_broken(s3, cases, folder):
    address = s3.put("run", cases / folder)
    for answer in ((404, "NoSuchKey"), (403, "AccessDenied"), (503, "SlowDown")):
        for file in (".metadata", "__0_0.distcp", "__1_0.distcp"):
            spoil(s3, {"answer": answer}, lambda request, file=file: request.path.endswith(file))
            assert s3("check", address, AWS_MAX_ATTEMPTS="1")["verdict"] == "error"


def test_a_store_that_ignores_ranges_is_an_error(s3, compare):
    s3.proxy.tamper = lambda request: request.headers.pop("range", None)
    assert compare()["verdict"] == "error"


@pytest.mark.parametrize("status", [400, 403, 500])
def test_an_error_page_that_quotes_the_credentials_is_not_shown(s3, compare, status):
    spoil(s3, {"answer": (status, "SignatureDoesNotMatch", " ".join(s3.keys.values()))}, lambda _: True)
    report = compare(AWS_MAX_ATTEMPTS="1")
    assert report["verdict"] == "error"
    assert f"answered {status}" in report["said"]
