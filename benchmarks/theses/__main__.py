"""Measure every table of docs/theses.md, and write it between its markers on the page."""

import argparse
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from benchmarks.theses import fitting, gondle, models, patients
from benchmarks.theses.tables import replace_marked_section

PAGE = Path(__file__).parents[2] / "docs" / "theses.md"


def build_experiments(directory: str | None, quick: bool) -> dict:
    """Return the experiments by marker name. Without a ``directory``, all patients are simulated."""
    simulated = cache(lambda: patients.simulated(12, 6, (128, 180)) if quick else patients.simulated())
    real = cache(
        lambda view="4ch": patients.real(directory, 24 if quick else None, view) if directory else simulated()
    )
    small_training_set = cache(lambda: replace(real(), training_loops=real().training_loops[:20]))
    textures, frames = (2, 2) if quick else (40, 24)
    thesis = cache(lambda: fitting.thesis(real(), textures=textures))
    full = cache(lambda: fitting.full(real(), textures=textures))
    return {
        "criteria": lambda: models.criteria(real()),
        "gaussianising": lambda: models.gaussianising(real()),
        "time-real": lambda: models.in_time(small_training_set()),
        "time-simulated": lambda: models.in_time(simulated()),
        "kernels": lambda: models.kernels(real()),
        "clipped": lambda: models.compare_clipping_recovery(real()),
        "appearance-thesis": lambda: fitting.appearance(thesis()),
        "appearance-full": lambda: fitting.appearance(full()),
        "algorithms-thesis": lambda: fitting.algorithms(thesis()),
        "algorithms-2ch": lambda: fitting.algorithms(fitting.thesis(real("2ch"))),
        "algorithms-full": lambda: fitting.algorithms(full()),
        "algorithms-simulated": lambda: fitting.algorithms(fitting.thesis(simulated())),
        "scales": lambda: fitting.scales(real()),
        "times": lambda: fitting.times({"Real ED and ES": real(), "Simulated cycle": simulated()}),
        "choices": lambda: fitting.compare_training_options(real()),
        "discs": lambda: gondle.discs(1, [16], 48) if quick else gondle.discs(),
        "tissues": lambda: gondle.tissues(real().scored[:frames]),
        "shrinking": lambda: gondle.shrinking_discs(1, 32) if quick else gondle.shrinking_discs(),
        "warps": lambda: gondle.known_warps(real().scored[:frames]),
        "heartbeats": lambda: gondle.heartbeats(real().scored[:frames]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "camus", nargs="?", help="the training directory; without it, tables are only printed"
    )
    parser.add_argument("--only", nargs="+", metavar="TABLE", help="by the names of the page's markers")
    parser.add_argument("--quick", action="store_true", help="a few patients; tables are only printed")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # CPU time would count the other threads' waiting
    available = build_experiments(arguments.camus, arguments.quick)
    if unknown := set(arguments.only or ()) - set(available):
        parser.error(f"there is no table {unknown.pop()}: choose from {', '.join(available)}")
    for name in arguments.only or available:
        table = available[name]()
        print(f"{name}, after {time.process_time():.0f} s of CPU time\n\n{table}\n", flush=True)
        if arguments.camus and not arguments.quick:
            PAGE.write_text(
                replace_marked_section(PAGE.read_text(encoding="utf-8"), name, table), encoding="utf-8"
            )


if __name__ == "__main__":
    main()
