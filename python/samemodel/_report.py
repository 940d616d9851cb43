"""What every call returns, and the exception that carries one."""

import html
import inspect
import json
from functools import cached_property
from typing import Any, Literal

from . import _native

Verdict = Literal["identical", "equivalent", "close", "sound", "different", "broken", "error"]
_FORMS = ("json", "html", "markdown", "text", "whole text")


class _Fields(dict[str, Any]):
    """An object of the JSON report, whose fields are also attributes. One that the JSON leaves out is None."""

    def __getattr__(self, name: str) -> Any:
        if name in self or name in inspect.get_annotations(type(self)):
            return self.get(name)
        raise AttributeError(f"{type(self).__name__} has no field {name!r}")


class Counts(_Fields):
    """How many entries have each status. `compared` is the sum of the next four."""

    compared: int
    identical: int
    equivalent: int
    close: int
    different: int
    missing: int
    extra: int
    ignored: int
    unread: int
    tensors: int | None
    elements: int | None


class Entry(_Fields):
    """What became of one tensor."""

    source: str | None
    sources: list[str] | None
    export: str | None
    status: str
    via: list[str]
    cause: str | None
    stats: dict[str, Any] | None
    quantized: dict[str, Any] | None


class Finding(_Fields):
    """An error, a warning or a note, in plain words."""

    code: str
    severity: Literal["error", "warning", "note"]
    message: str


class Scope(_Fields):
    """What a pass proves, and each tolerance or pattern in force."""

    proved: list[Literal["weights", "settings", "training-state", "outputs", "files"]]
    options: list[str]


class Report:
    """All that a call found. It is falsy unless it passed, and prints as the command does."""

    verdict: Verdict
    passed: bool

    def __init__(self, native: _native.Report) -> None:
        self.verdict, self.passed = native.verdict, native.passed
        self._render = native.render

    @cached_property
    def counts(self) -> Counts:
        return Counts(self._fields["counts"])

    @cached_property
    def scope(self) -> Scope:
        """Empty unless the report passed."""
        return Scope(self._fields.get("scope", {"proved": [], "options": []}))

    @cached_property
    def entries(self) -> list[Entry]:
        return [Entry(entry) for entry in self._fields["entries"]]

    @cached_property
    def findings(self) -> list[Finding]:
        """Errors, then warnings, then notes."""
        return [Finding(finding) for finding in self._fields["findings"]]

    @cached_property
    def contents(self) -> list[dict[str, Any]]:
        """The tensors and plain values that `inspect` found."""
        return list(self._fields.get("contents", []))

    def to_json(self) -> str:
        """What `--json` prints."""
        return self._render("json")

    def to_html(self) -> str:
        """The self-contained page that `--html` saves."""
        return self._render("html")

    def to_markdown(self) -> str:
        """What `--markdown` prints."""
        return self._render("markdown")

    def to_text(self, *, all: bool = False) -> str:
        """What the command prints. With `all`, long lists are not cut."""
        return self._render("whole text" if all else "text")

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.to_text().removesuffix("\n")

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and scripts apart from the notebook's.
        style = "width: 100%; height: 36rem; border: 0; resize: vertical"
        page = html.escape(self.to_html())
        return f'<iframe title="samemodel report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets the renderings, since the native report cannot travel."""
        renderings = {form: self._render(form) for form in _FORMS}
        return {"verdict": self.verdict, "passed": self.passed, "_render": renderings.__getitem__}

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return dict(json.loads(self.to_json()))


class Error(RuntimeError):
    """There is no verdict, or the call refused to go on. `report` holds what was found."""

    report: Report

    def __init__(self, report: Report, reason: str = "") -> None:
        super().__init__(report, reason)
        self.report = report

    def __str__(self) -> str:
        return f"{self.args[1]}\n\n{self.report}".strip()


def concluded(native: _native.Report) -> Report:
    """The report, unless it has no verdict."""
    report = Report(native)
    if report.verdict == "error":
        raise Error(report)
    return report
