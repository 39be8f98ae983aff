from typing import Annotated

import typer

from sfumato.app.cli import common
from sfumato.app.cli.output import Output
from sfumato.app.cli.style_arguments import StyleArguments, expand_style_arguments

CONTENTS_HELP = "Photos, directories of photos, videos, or - for an image on standard input."


@expand_style_arguments
def stylize(
    arguments: StyleArguments,
    contents: Annotated[list[str], typer.Argument(metavar="CONTENT...", help=CONTENTS_HELP)],
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Paint photos and videos in the style of a painting, or of a blend of several."""
    from sfumato.batch.file_jobs import check_file_job, plan_file_jobs
    from sfumato.batch.output_paths import check_not_input

    labels, options = arguments.get_labels(), arguments.build_options()
    with Output(out, as_json) as output:
        jobs = plan_file_jobs(list(map(output.resolve_input, contents)), output.path, labels)
        if len(jobs) == 1:
            check_not_input(jobs[0].target, arguments.list_input_files())
            if not as_json:  # fails before torch is imported; with --json, the batch reports the same failure
                check_file_job(jobs[0], overwrite)

        stylizer, layers = arguments.load_pipeline()
        from sfumato.pipelines.file_batch import stylize_files

        transfer = stylizer.prepare(layers, **options)
        output.report_batch(lambda progress: stylize_files(transfer, jobs, overwrite, progress), len(jobs))
