"""What the loopback Hub serves: repositories with commits, branches and pull requests."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

LARGE_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
CONVERSION_TITLE = "Adding `safetensors` variant of this model"


class File:
    """Content in memory, or a path that is sent from disk."""

    def __init__(self, name, content):
        self.content = content.encode() if isinstance(content, str) else content
        self.size = self.content.stat().st_size if isinstance(content, Path) else len(self.content)
        self.is_lfs = name.endswith(LARGE_FILE_SUFFIXES)

    @cached_property
    def sha256(self):
        if not isinstance(self.content, Path):
            return hashlib.sha256(self.content).hexdigest()
        with self.content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @cached_property
    def oid(self):
        """Git's id of the content or, for a large file, of its pointer."""
        blob = self.sha256.encode() if self.is_lfs else self.read()
        return hashlib.sha1(b"blob %d\0" % len(blob) + blob).hexdigest()

    @property
    def etag(self):
        return self.sha256 if self.is_lfs else self.oid

    def read(self):
        return self.content.read_bytes() if isinstance(self.content, Path) else self.content


@dataclass
class Commit:
    id: str
    files: dict
    parent: "Commit | None"

    def history(self):
        return [self, *(self.parent.history() if self.parent else [])]


@dataclass
class Discussion:
    title: str
    base: str | None
    status: str = "open"
    commits: list = field(default_factory=list)
    merge_commit: str | None = None


class Repository:
    """`access` is public, private or gated."""

    def __init__(self, name, files, access="public"):
        self.name, self.access = name, access
        self.refs, self.commits, self.discussions = {}, {}, {}
        self.commit(files)

    def find(self, revision):
        return self.refs.get(revision.removeprefix("refs/heads/")) or self.commits.get(revision)

    def commit(self, changes, ref="main", start="main"):
        """`changes` maps paths to their content, or to None to remove them. A new ref begins at `start`."""
        parent = self.refs.get(ref) or self.find(start)
        files = {path: file for path, file in (parent.files if parent else {}).items() if path not in changes}
        files |= {path: File(path, content) for path, content in changes.items() if content is not None}
        commit = Commit(hashlib.sha1(f"{self.name} {len(self.commits)}".encode()).hexdigest(), files, parent)
        self.commits[commit.id] = self.refs[ref] = commit
        return commit.id

    def discuss(self, title, base=None):
        number = len(self.discussions) + 1
        self.discussions[number] = Discussion(title, base)
        return number

    def pull_request(self, changes, base="main", title=CONVERSION_TITLE):
        number = self.discuss(title, base)
        self.discussions[number].commits.append(self.commit(changes, f"refs/pr/{number}", base))
        return number

    def merge(self, number):
        discussion = self.discussions[number]
        discussion.status = "merged"
        self.refs[discussion.base] = self.refs[f"refs/pr/{number}"]

    def squash(self, number):
        """Merges as one new commit, and deletes the pull request's reference."""
        discussion, head = self.discussions[number], self.refs.pop(f"refs/pr/{number}")
        changes = {path: it.content for path, it in head.files.items() if head.parent.files.get(path) is not it}
        discussion.status, discussion.merge_commit = "merged", self.commit(changes, discussion.base)
