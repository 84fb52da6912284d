"""`evaluate`: scores a release that exists on the user's samples."""

from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.common.errors import InputError, SourceUnavailable
from hubtool.common.progress import log
from hubtool.pipeline.job import recipe_for, workspace
from hubtool.pipeline.options import Options
from hubtool.pipeline.scoring import ModelScorer, warn_if_no_gain
from hubtool.pipeline.with_source import FilesToRun, open_files
from hubtool.release.formats import DEFAULT_FORMAT
from hubtool.release.scores import Evaluation
from hubtool.scoring.reading import choose_rows


@dataclass(frozen=True)
class Evaluated(Evaluation):
    release: str


def evaluate(release: str | Path, *, options: Options, endpoint: str | None = None) -> Evaluated:
    """Scores each file of a release on `options.samples`, beside the trained model and its base. Writes nothing."""
    if not (options.samples or options.set.get("samples")):
        raise InputError("`evaluate` needs samples. Pass a file, a folder or a data set's id with --samples.")
    with workspace(replace(options, max_disk=None), endpoint) as fetcher:
        files = open_files(release, options, fetcher)
        chosen, has_source = choose_rows(files.recipe, fetcher), True
        assert chosen
        try:
            route, model, exporter = files.open_source()
        except SourceUnavailable as cause:
            if options.source or files.recipe.format != DEFAULT_FORMAT:  # other formats lack what reads the samples
                raise
            log.info(f"Scoring the release alone. {cause}")
            has_source = False
            route, model, exporter = _as_its_own_source(files).open_source()
        scorer = ModelScorer(route, model, chosen, fetcher.scratch, has_source=has_source)
        evaluation = scorer.score(exporter, files.stored)
    warn_if_no_gain(evaluation)
    return Evaluated(str(release), **vars(evaluation))


def _as_its_own_source(files: FilesToRun) -> FilesToRun:
    options = Options(format=DEFAULT_FORMAT, trust_remote_code=files.options.trust_remote_code)
    fetcher = replace(files.fetcher, from_manifest=False, locked=False)
    return replace(files, recipe=recipe_for(files.stored.folder, options), options=options, fetcher=fetcher)
