"""The ``train`` and ``evaluate`` commands."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import echotorch as et
from echotorch.cli.options import Algorithm, Device, ModelFile, Warp, WholeCycle, show_progress
from echotorch.segmentation.settings import Average

Dataset = Annotated[Path, Argument(help="A directory in the CAMUS, EchoNet-Dynamic or plain layout.")]


def run_train_command(
    dataset: Dataset,
    output: Annotated[Path, Option("--output", "-o", help="The model file to write.")],
    features: Annotated[
        Literal["learned", "intensity", "gaussianised", "radon"],
        Option(help="All but the first suit small sets."),
    ] = "learned",
    view: Annotated[list[str] | None, Option(help="Train only this view; may be repeated.")] = None,
    fine_tune: Annotated[
        bool, Option("--fine-tune", help="Start from --model, or from the bundled model.")
    ] = False,
    model: ModelFile = None,
    steps: Annotated[
        int | None, Option(help="Training steps for each network; the localiser takes at most 5,000.")
    ] = None,
    harmonics: Annotated[int, Option(help="Harmonics of the cyclic shape model.")] = 3,
    modes: Annotated[
        str | None,
        Option(help="Shape modes: a number, or variance, aic, aicc, caic, bic, laplace or anatomical."),
    ] = None,
    correlation: Annotated[
        bool, Option("--correlation", help="Take the shape modes from the correlation matrix.")
    ] = False,
    average: Annotated[Average, Option(help="How the atlas averages the features.")] = "mean",
    texture_modes: Annotated[int, Option(help="Above 0, the texture modes of an appearance model.")] = 0,
    wrong_view: Annotated[
        list[Path] | None, Option(help="A loop of the heart to learn to decline; may be repeated.")
    ] = None,
    no_heart: Annotated[list[Path] | None, Option(help="A loop without a heart to learn to decline.")] = None,
    seed: int = 0,
    licence: Annotated[
        Path | None, Option(help="A text file of terms and credit to store in the model.")
    ] = None,
    device: Device = None,
) -> None:
    """Train networks, shape model and atlas. After an interruption the same command resumes."""
    from echotorch.io.atomic import write_atomically
    from echotorch.io.datasets import list_dataset_files
    from echotorch.io.reader_utils import translate_parser_errors

    licence_text = None
    if licence is not None:
        with translate_parser_errors(licence):
            licence_text = licence.read_text(encoding="utf-8-sig").strip()
    base = et.load_model(model, device) if fine_tune or model else None
    mode_selection: Any = modes and (int(modes) if modes.isdecimal() else modes.lower())
    checkpoints = output.parent / f"{output.name}.checkpoints"
    inputs = [
        *list_dataset_files(dataset),
        *filter(None, (model, licence, *(wrong_view or ()), *(no_heart or ()))),
    ]
    with write_atomically(output, inputs) as temporary:
        trained = et.train(
            dataset,
            features,
            views=view,
            base=base,
            steps=steps,
            harmonics=harmonics,
            modes=mode_selection,
            correlation=correlation,
            average=average,
            texture_modes=texture_modes,
            wrong_views=wrong_view or (),
            no_heart=no_heart or (),
            seed=seed,
            checkpoints=checkpoints,
            licence=licence_text,
            device=device,
            progress=show_progress,
            report=partial(print, flush=True),
        )
        et.save_model(trained, temporary)
    shutil.rmtree(checkpoints, ignore_errors=True)
    loop_counts = (f"{count} {name} loops" for name, count in trained.about["loops"].items())
    print(f"Wrote {output}: {', '.join(loop_counts)}")


def run_evaluate_command(
    dataset: Dataset,
    model: ModelFile = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write the figures to NAME.json, and each case to NAME-cases.csv."),
    ] = None,
    name_views: Annotated[bool, Option("--name-views", help="Tell the model each loop's view.")] = False,
    split: Annotated[str | None, Option(help="The part of EchoNet-Dynamic to score, if not TEST.")] = None,
    algorithm: Algorithm = "inverse",
    warp: Warp = "motion",
    whole_cycle: WholeCycle = True,
    device: Device = None,
) -> None:
    """Score a model against labelled loops, whether or not it declines them."""
    from echotorch.io.atomic import write_atomically
    from echotorch.io.datasets import list_dataset_files
    from echotorch.report.tables.spreadsheets import format_cases_csv
    from echotorch.training.metrics import build_case_rows, summarise_scores
    from echotorch.training.scores import score_dataset

    scores = score_dataset(
        et.load_model(model, device),
        dataset,
        name_views,
        show_progress,
        split,
        algorithm=algorithm,
        warp=warp,
        whole_cycle=whole_cycle,
    )
    metrics = summarise_scores(scores)
    for name, value in metrics.items():
        print(f"{name:<42}{'-' if value is None else f'{value:.4g}'}")
    if output is not None:
        inputs = [*list_dataset_files(dataset), *filter(None, (model,))]
        cases = output.parent / f"{output.stem}-cases.csv"
        with write_atomically(output, inputs) as summary, write_atomically(cases, inputs) as table:
            summary.write_text(json.dumps(metrics, indent=1) + "\n", encoding="utf-8")
            table.write_text(format_cases_csv(build_case_rows(scores)), encoding="utf-8", newline="")
