"""The files that ``echotorch analyze`` writes."""

import json
from collections.abc import Sequence

from echotorch.clinical.analysis import Analysis, analyze_loops
from echotorch.clinical.loop import Loop
from echotorch.core.cine import Cine
from echotorch.io.atomic import write_all_atomically
from echotorch.io.reader_utils import PathArgument
from echotorch.report.html.page import render_report_page
from echotorch.report.study_json import build_report_document
from echotorch.report.tables.spreadsheets import format_global_csv, format_segments_csv
from echotorch.segmentation.model import Model
from echotorch.segmentation.result import Segmentation

REPORT_FILE_NAMES = ("report.html", "report.json", "global.csv", "segments.csv")


def write_report(
    folder: PathArgument, analysis: Analysis, inputs: Sequence[PathArgument] = (), label: str | None = None
) -> None:
    """Write `REPORT_FILE_NAMES` atomically: no existing file is replaced until all four are complete.

    Args:
        folder: the output directory, which is created if it does not exist.
        analysis: the study's measures.
        inputs: files that must not be overwritten, in addition to the study's.
        label: the report's title, such as a study number.
    """
    document = build_report_document(analysis, label)
    texts = (
        render_report_page(analysis, document),
        json.dumps(document, allow_nan=False, indent=1) + "\n",
        format_global_csv(document),
        format_segments_csv(document),
    )
    with write_all_atomically(folder, REPORT_FILE_NAMES, [*analysis.inputs, *inputs]) as paths:
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode())


def write_loop_report(
    output_directory: PathArgument,
    cine: Cine,
    result: Segmentation,
    model: Model | None = None,
    inputs: Sequence[PathArgument] = (),
) -> None:
    """Write `REPORT_FILE_NAMES` for one segmented loop.

    Args:
        output_directory: created if it does not exist.
        cine: the loop.
        result: its segmentation.
        model: the model that segmented it, which gives the reference motion.
        inputs: files that must not be overwritten.
    """
    write_report(output_directory, analyze_loops([Loop(cine, result, model)]), inputs)
