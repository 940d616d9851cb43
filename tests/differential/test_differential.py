"""Exit 0 means that the loader gets the source's model, and a harmless change does not cost it."""

from collections import Counter

from trials import trials

SEEDS = range(440)


def test_the_verdict_agrees_with_the_real_loader(binary, tmp_path):
    done = list(trials(binary, SEEDS, tmp_path))
    assert [str(trial) for trial in done if trial.fault()] == []
    seen = Counter(trial.loader for trial in done)
    assert min(seen[outcome] for outcome in ("same", "other", "not loaded", "fails")) >= 10, seen
    assert sum(trial.is_meant_harmless and trial.compare["passed"] for trial in done) >= 50
