"""Writing the CSV tables, the workbook and the summary page, one study at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count, groupby
from pathlib import Path
from typing import TextIO

from echotorch.batch import columns, optional_outputs
from echotorch.batch.job import Job, Outcome, Task
from echotorch.batch.studies import ResultRow, StudyStage, build_biplane_outcome, measure_study_stages
from echotorch.batch.summary import BatchSummary
from echotorch.datasets.batch_layout import LOOP_OUTPUT_DIRECTORY, OUTPUT_FILE_NAMES
from echotorch.io.atomic import write_all_atomically
from echotorch.report.tables.spreadsheets import escape_formula, write_rows
from echotorch.report.tables.workbook import Sheet, open_workbook


def _iter_studies(
    inputs: Iterable[tuple[int, Task, Outcome]], job: Job
) -> Iterator[tuple[list[ResultRow], list[StudyStage]]]:
    """Yield each study's loop and biplane rows, and its stages. Unlabelled studies are numbered."""
    row_numbers, study_numbers = count(1), count(1)
    may_have_files = job.optional or (job.output / LOOP_OUTPUT_DIRECTORY).exists()
    for _, members in groupby(inputs, lambda member: member[0]):
        study, rows = "", []
        for _, task, outcome in members:
            study = study or task.study or ("" if outcome.kind == "other" else f"auto-{next(study_numbers)}")
            files = (
                optional_outputs.list_outputs(job.output, task.key)
                if may_have_files and outcome.values
                else ()
            )
            rows.append(ResultRow(next(row_numbers), task, study, outcome, files))
        stages = [] if rows[0].outcome.kind == "other" else measure_study_stages(rows)
        pairs = [
            ResultRow(next(row_numbers), Task("", "", ""), study, outcome, pair=pair)
            for outcome, pair in map(build_biplane_outcome, stages if len(rows) > 1 else ())
        ]
        yield rows + pairs, stages


def _write_row(file: TextIO, sheet: Sheet, header: Sequence[str], cells: columns.Cells) -> None:
    sheet.add(row := [cells.get(name) for name in header])
    write_rows(file, [[escape_formula(cell) if isinstance(cell, str) else cell for cell in row]])


def write_tables(
    inputs: Iterable[tuple[int, Task, Outcome]], job: Job, source: Path, unused_columns: Sequence[str]
) -> BatchSummary:
    """Write the tables, the workbook and the summary page. None appears until all are complete.

    Args:
        inputs: the rows of `ResultDatabase.iter_rows`.
        job: supplies the output directory and the release.
        source: the run's input, which is never overwritten.
        unused_columns: the manifest's ignored columns, for the page.
    """
    summary = BatchSummary()
    with (
        write_all_atomically(job.output, OUTPUT_FILE_NAMES, [source]) as (*tables, workbook, page),
        ExitStack() as stack,
    ):
        # Excel needs the byte-order mark to read UTF-8; a file's name need not be UTF-8 at all.
        results, studies, segments = files = [
            stack.enter_context(path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline=""))
            for path in tables
        ]
        for file, header in zip(
            files, (columns.RESULT_COLUMNS, columns.STUDY_COLUMNS, columns.SEGMENT_COLUMNS), strict=True
        ):
            write_rows(file, [header])
        book = stack.enter_context(open_workbook(workbook))
        studies_sheet = Sheet(book, "studies", columns.STUDY_COLUMNS)
        results_sheet = Sheet(book, "results", columns.RESULT_COLUMNS)
        for rows, stages in _iter_studies(inputs, job):
            for row in rows:
                summary.add_row(row)
                _write_row(results, results_sheet, columns.RESULT_COLUMNS, columns.build_result_cells(row))
            for number, stage in enumerate(stages, 1):
                summary.counts["stage", columns.get_stage_status(stage)] += 1
                _write_row(
                    studies, studies_sheet, columns.STUDY_COLUMNS, columns.build_study_cells(number, stage)
                )
                segments.writelines(columns.format_segment_lines(number, stage))
        text = summary.render_page(job.release, unused_columns)
        page.write_text(text, encoding="utf-8", errors="backslashreplace")
    return summary
