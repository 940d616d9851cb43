"""Holds samemodel against the real loaders, on seeded mutations of small packages.

python tests/differential/trials.py target/release/samemodel 0 5000   # the first and last seed
"""

import contextlib
import json
import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import diffusers
import torch
import transformers
from mutations import HARMFUL, HARMLESS
from subjects import SUBJECTS, NotLoadedError


@dataclass
class Trial:
    story: str
    #: `same`, `other settings` (and the same outputs), `other`, `not loaded` or `fails`.
    loader: str
    is_meant_harmless: bool
    compare: dict
    check: dict | None

    def fault(self):
        if self.compare["passed"] and self.loader not in ("same", "other settings"):
            return "false pass"
        if self.check and self.check["passed"]:
            return "false pass of check"
        if not self.compare["passed"] and self.is_meant_harmless and self.loader == "same":
            return "false alarm"
        return "crash" if any(it["code"] == "bug" for it in self.compare["findings"]) else None

    def __str__(self):
        errors = [it["message"] for it in self.compare["findings"] if it["severity"] == "error"]
        return f"{self.fault()}: {self.story}; the loader: {self.loader}; {self.compare['verdict']} {errors}"


def observe(subject, folder):
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        outputs, settings = subject.run(folder)
    return [it.double().tolist() if torch.is_tensor(it) else it for it in outputs], settings


def loader_says(subject, folder, expected):
    try:
        outputs, settings = observe(subject, folder)
    except NotLoadedError:
        return "not loaded"
    except BaseException as error:  # A panic of tokenizers is no Exception.
        if isinstance(error, KeyboardInterrupt):
            raise
        return "fails"
    return "other" if outputs != expected[0] else "same" if settings == expected[1] else "other settings"


def mutate(rng, folder):
    """What was done, and whether all of it was meant to be harmless."""
    kinds = rng.choice(
        [[HARMFUL], [HARMFUL], [HARMFUL, HARMFUL], [HARMLESS, HARMFUL], [HARMLESS], [HARMLESS, HARMLESS]]
    )
    done = []
    for kind in kinds:
        # A mutation may find nothing to work on, after an earlier one or in this kind of package.
        for mutation in rng.sample(kind, len(kind)):
            with contextlib.suppress(Exception):
                done.append(f"{mutation.__name__} ({mutation(rng, folder)})")
                break
    return ", ".join(done), HARMFUL not in kinds


def trials(binary, seeds, work):
    def report(*words):
        return json.loads(subprocess.run([binary, *words, "--json"], capture_output=True, check=False).stdout)

    expected = {}
    for seed in seeds:
        name = list(SUBJECTS)[seed % len(SUBJECTS)]
        subject, source, export = SUBJECTS[name], work / name / "source", work / name / "export"
        if name not in expected:
            torch.manual_seed(0)
            subject.save(source)
            expected[name] = observe(subject, source)
        shutil.rmtree(export, ignore_errors=True)
        shutil.copytree(source, export)
        story, is_meant_harmless = mutate(random.Random(seed), export)
        loader = loader_says(subject, export, expected[name])
        check = report("check", export) if loader == "not loaded" else None
        yield Trial(
            f"seed {seed}, {name}: {story}", loader, is_meant_harmless, report("compare", source, export), check
        )


def main(binary, first, last):
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    diffusers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    counts = Counter()
    with tempfile.TemporaryDirectory() as work:
        for trial in trials(binary, range(int(first), int(last) + 1), Path(work)):
            counts[trial.loader, trial.fault() or ("passed" if trial.compare["passed"] else "refused")] += 1
            if trial.fault():
                print(trial, flush=True)
    for (loader, outcome), count in sorted(counts.items()):
        print(f"{count:6}  the loader: {loader:16} samemodel: {outcome}")
    return any(outcome not in ("passed", "refused") for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
