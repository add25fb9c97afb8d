"""The three kinds of artifact."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import InputError


class Damaged(InputError):
    """A file of an artifact is missing, or is not as it was written."""


@dataclass(frozen=True)
class ArtifactKind:
    """A kind of artifact.

    Attributes:
        noun: What messages call it.
        format: The tag in its manifest.
        version: The format number that this release writes.
        manifest: The name of its manifest's file.
        remedy: What a user should do about a damaged one.
        replaces_damaged: A write may replace a manifest that cannot be parsed. That is safe only if no other program
            would give a file this name.
    """

    noun: str
    format: str
    version: int
    manifest: str
    remedy: str
    replaces_damaged: bool = False

    @property
    def journal(self) -> str:
        """The name of the file that lists the old and the new files while a commit runs, or after it was killed."""
        return f"{self.manifest}.journal"

    def damaged(self, path: Path, cause: str) -> Damaged:
        """Return the error for a damaged file of an artifact of this kind."""
        return Damaged(f"{path} is damaged ({cause[:200]}); {self.remedy}")


BUNDLE = ArtifactKind("bundle", "tilewright-bundle", 3, "manifest.json", "copy or export the bundle again")
PACK = ArtifactKind("pack", "tilewright-pack", 2, "manifest.json", "copy or write the pack again")
SAVED_MODEL = ArtifactKind(
    "saved model", "tilewright-model", 3, "tilewright-model.json", "copy or save the model again", replaces_damaged=True
)
KINDS = (BUNDLE, PACK, SAVED_MODEL)
