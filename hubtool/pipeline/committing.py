"""The last step of a build: commits its releases one after another, once all have passed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from hubtool.common.errors import CheckFailed, HubError, HubtoolError, InputError
from hubtool.common.progress import log
from hubtool.destinations.base import CommitResult, Destination
from hubtool.destinations.listing import Release, with_reasons
from hubtool.pipeline.needs import Needs
from hubtool.pipeline.planning import PlannedRelease
from hubtool.pipeline.quantizations import refuse_to_drop_types
from hubtool.release.checks import Verification
from hubtool.release.manifest import LoaderRecord, Manifest
from hubtool.release.scores import Evaluation


@dataclass(frozen=True)
class BuildResult:
    manifest: Manifest | None
    """None for the dry run of a streamed build."""
    loader: LoaderRecord
    verification: Verification
    commit: CommitResult
    built: bool = False
    needs: Needs | None = None
    measured: Evaluation | None = None
    """The scores that this command measured, which hold more than the manifest's."""

    @property
    def evaluation(self) -> Evaluation:
        return self.measured or (self.manifest and self.manifest.evaluation) or Evaluation()


@dataclass(frozen=True)
class Ready(ABC):
    """A release that waits for the others of its build."""

    destination: Destination

    @property
    def new_scores(self) -> Evaluation | None:
        """The scores of the release that a commit would send."""
        return None

    def check(self) -> None:  # noqa: B027
        """Raises if the commit would be refused."""

    @abstractmethod
    def commit(self) -> BuildResult: ...


@dataclass(frozen=True)
class InPlace(Ready):
    """The destination holds it already. A tag or a branch may still have to be made."""

    def check(self) -> None:
        self.destination.check_tag(will_commit=False)

    def commit(self) -> BuildResult:
        manifest = self.destination.listing.require_manifest()
        return BuildResult(manifest, manifest.loader, manifest.verification, self.destination.commit_nothing())


@dataclass(frozen=True)
class Finished(Ready):
    """An earlier command built it."""

    release: Release
    is_rollback: bool = False
    """Whether it is an earlier version of the destination's own, whose history keeps whatever it replaces."""

    def __post_init__(self) -> None:
        if not self.is_rollback:
            self.destination.refuse_other_format(self.release.manifest.release_format)
            refuse_to_drop_types(self.release.manifest, self.destination)

    @property
    def new_scores(self) -> Evaluation | None:
        return self.release.manifest.evaluation

    def check(self) -> None:
        self.destination.check_commit(self.release)

    def commit(self) -> BuildResult:
        manifest = self.release.manifest
        commit = self.destination.commit(self.release, manifest.verification)
        return BuildResult(manifest, manifest.loader, manifest.verification, commit)


@dataclass(frozen=True)
class Built(Ready):
    release: Release
    verification: Verification
    needs: Needs | None
    evaluation: Evaluation | None

    @property
    def new_scores(self) -> Evaluation | None:
        return self.evaluation

    def check(self) -> None:
        self.destination.check_commit(self.release)

    def commit(self) -> BuildResult:
        manifest, commit = self.release.manifest, self.destination.commit(self.release, self.verification)
        return BuildResult(
            manifest, manifest.loader, self.verification, commit, built=True, needs=self.needs, measured=self.evaluation
        )


@dataclass(frozen=True)
class Skipped(Ready):
    """A dry run does not build a streamed release, since it would download everything and keep nothing."""

    release: PlannedRelease
    needs: Needs | None

    def commit(self) -> BuildResult:
        recipe, kept = self.release.job.recipe, self.release.kept.files
        changes = [
            each for each in self.destination.listing.changes_by_name(self.release.sizes) if each.path not in kept
        ]
        commit = CommitResult(with_reasons(changes, recipe.included.files, recipe.format))
        return BuildResult(None, self.release.plan.loader, Verification("none"), commit, needs=self.needs)


def commit_all(releases: Sequence[Ready]) -> list[BuildResult]:
    """Commits each release. If one of several fails, the error says which are published."""
    if len(releases) == 1:
        return [releases[0].commit()]
    for release in releases:
        release.check()
    names, results = [release.destination.name for release in releases], list[BuildResult]()
    for release in releases:
        try:
            results.append(release.commit())
        except (HubtoolError, OSError) as error:
            if release.destination.dry_run:
                raise
            kind = next((kind for kind in (HubError, CheckFailed) if isinstance(error, kind)), InputError)
            done, left = names[: len(results)], names[len(results) :]
            raise kind(
                f"{error}\nPublished: {', '.join(done) or 'none'}. Not published: {', '.join(left)}. Once that is "
                "fixed, run the command again to publish the rest."
            ) from None
        if results[-1].commit.is_new:
            log.info(f"Finished {release.destination.name}")
    return results
