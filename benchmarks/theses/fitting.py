"""Casero's claims about the fit, in the thesis's set-up and in that of ``train --features intensity``."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch

from benchmarks.theses.patients import Patients
from benchmarks.theses.tables import format_comparison, format_table
from echotorch.features.canvas import make_sector_grid, normalise
from echotorch.features.kinds import FIXED_FEATURES
from echotorch.features.observation import FeatureOutput, Features, Hints, LoopBatch
from echotorch.segmentation.atlas import ViewModel
from echotorch.segmentation.fit.fitter import Fitter, Method
from echotorch.segmentation.settings import INTENSITY, Level, Settings
from echotorch.shape.cyclic import train_shape_model
from echotorch.shape.outline import compute_region_polygons
from echotorch.shape.pose import compute_ventricle_pose
from echotorch.shape.volume import compute_cavity_sizes
from echotorch.training.scores import DIVERGENCE_THRESHOLD, compute_contour_distances
from echotorch.training.views import train_view
from echotorch_kernels import similarity

CPU = torch.device("cpu")
HEADER = ["Fit", "Frames diverged, %", "Landmark error, mm"]
ROUNDS = 4  # of the fitter's ten iterations, so that the thesis's single level runs until it stops
ALGORITHMS = {
    "Whole cycle, inverse compositional": {},
    "Frame by frame, inverse compositional": {"whole_cycle": False},
    "Whole cycle, forward additive": {"inverse": False},
}


class GreyLevelFeatures(Features):
    """The thesis's features: the loop's normalised grey levels, at ``scale`` times 256 x 360 pixels."""

    def __init__(self, scale):
        super().__init__()
        self.size = int(256 * scale), int(360 * scale)

    def observe(self, loops, hints):
        canvas = make_sector_grid(loops.sector, hints.compute_axes(loops.sector), self.size)
        inside = canvas.rasterise_polygon(loops.sector).float()
        grey = (normalise(canvas.draw(loops.frames, 2), inside) * inside[:, None])[:, :, None]
        return FeatureOutput(canvas, grey, grey, torch.ones(1))


@dataclass(frozen=True)
class FitSetup:
    """A model of the training patients. Without ``full`` it fits one similarity, from the mean pose."""

    patients: Patients
    features: Features
    settings: Settings
    full: bool
    average: str = "mean"
    textures: int = 0

    @cached_property
    def model(self) -> ViewModel:
        examples = self.patients.training_examples
        cycles, phases = zip(*((example.shapes, example.phases) for example in examples), strict=True)
        shape = train_shape_model(cycles, phases, False, self.settings.levels[-1].modes, 3)
        return train_view(examples, self.features, self.settings, shape, CPU, self.average, self.textures)

    @cached_property
    def observations(self) -> list[FeatureOutput]:
        return [
            self.features.observe(
                LoopBatch(
                    example.frames[None],
                    torch.tensor([len(example.frames)]),
                    example.sector[None],
                    torch.zeros(1, 1),
                ),
                Hints(1 / example.axes[1:], mirrored=False, apex_down=False),
            )
            for example in self.patients.test_examples
        ]

    def iter_fit_calls(
        self, textures: int = 0, inverse: bool = True, whole_cycle: bool = True
    ) -> Iterator[Callable]:
        """Yield, for each test patient, a call that fits the loop and returns its shapes and timing."""
        atlases = tuple(
            replace(atlas, textures=atlas.textures[:textures] if textures else None)
            for atlas in self.model.atlases
        )
        rounds = 1 if self.full else ROUNDS
        model = replace(self.model, atlases=atlases * rounds)
        settings = replace(self.settings, levels=self.settings.levels * rounds)
        fitter, view = Fitter([model], settings, uses_line_search=True), torch.tensor([0])
        method = Method(
            "inverse" if inverse else "forward", "motion" if self.full else "similarity", whole_cycle
        )
        for example, observation in zip(self.patients.test_examples, self.observations, strict=True):
            # The labelled cavity sizes replace the phases that the thesis takes from the ECG.
            sizes = compute_cavity_sizes(example.shapes.chunk(2, dim=1)[0], False)
            lengths = torch.tensor([len(example.frames)])
            pose = None if self.full else model.pose[None]
            yield partial(fitter, view, observation.maps, lengths, pose, sizes[None], None, method)

    @torch.inference_mode()
    def compute_scores(self, fit: bool = True, **method):
        """Return (2, patients, T): 100 for a diverged frame or else 0, and the endocardial error in mm."""
        rows = []
        for labelled, example, observation, run in zip(
            self.patients.scored,
            self.patients.test_examples,
            self.observations,
            self.iter_fit_calls(**method),
            strict=True,
        ):
            start = self.model.shape.shapes(example.phases, torch.zeros(1, 0))
            shapes = run()[0][0] if fit else similarity.apply(self.model.pose, start)
            shapes, truth = similarity.apply(observation.canvas.pose, shapes), example.shapes
            distance, _ = compute_contour_distances(
                compute_region_polygons(shapes, False)[0], compute_region_polygons(truth, False)[0]
            )
            diverged = distance > DIVERGENCE_THRESHOLD * similarity.scale(
                compute_ventricle_pose(truth, False)
            )
            error = (shapes - truth).chunk(2, dim=1)[0].norm(dim=2).mean(1) * labelled.cine.spacing[0]
            rows.append(torch.stack([100 * diverged, error]))
        return torch.stack(rows, dim=1).numpy()


def thesis(patients: Patients, scale: float = 0.25, textures: int = 0) -> FitSetup:
    """Return the thesis's setup: one level, about one sample per pixel, and equal sample weights."""
    level = Level(0, 0.1, 1 / (140 * scale), 1, 1e5, (0, 0, 0))
    settings = replace(INTENSITY, levels=(level,), floor=1000, tolerance=0.04 * scale)
    return FitSetup(patients, GreyLevelFeatures(scale), settings, False, textures=textures)


def full(patients: Patients, features: str = "intensity", **options) -> FitSetup:
    """Return the setup of ``echotorch train`` with ``features``. ``options`` are fields of `FitSetup`."""
    return FitSetup(patients, FIXED_FEATURES[features](), INTENSITY, True, **options)


def _format_results(results: dict) -> str:
    """The last column is Casero's (Table 6.5): the median error of the frames that did not diverge."""
    lines = format_comparison(HEADER, {name: scores.mean(2) for name, scores in results.items()}, [1, 2])
    converged_errors = (errors[diverged == 0] for diverged, errors in results.values())
    cells = (f" {np.median(errors):.2f} |" if len(errors) else " |" for errors in converged_errors)
    return "\n".join(map(str.__add__, lines.splitlines(), [" Median of the rest |", "---|", *cells]))


def appearance(setup: FitSetup) -> str:
    """Tabulate the fit of ``setup`` with a fixed atlas and with increasing numbers of texture modes."""
    counts = [count for count in (1, 2, 5, 10, 20, 40) if count <= setup.textures]
    results = {
        f"{count} texture mode{'s' * (count > 1)}": setup.compute_scores(textures=count) for count in counts
    }
    return _format_results({"Fixed atlas": setup.compute_scores()} | results)


def algorithms(setup: FitSetup) -> str:
    """Tabulate the fit of ``setup`` with each of `ALGORITHMS`."""
    return _format_results({name: setup.compute_scores(**method) for name, method in ALGORITHMS.items()})


def scales(patients: Patients) -> str:
    """Tabulate the thesis's fit on ``patients`` at three image resolutions."""
    sizes = {"256 x 360": 1, "128 x 180": 0.5, "64 x 90": 0.25}
    results = {name: thesis(patients, scale).compute_scores() for name, scale in sizes.items()}
    return _format_results(results | {"No fit": thesis(patients).compute_scores(fit=False)})


@torch.inference_mode()
def times(data: dict[str, Patients]) -> str:
    """Tabulate a fit's CPU time on one thread. Methods are interleaved, so load affects all equally."""

    def measure_cpu_seconds(run: Callable) -> float:
        run()  # fills the model's caches
        start = time.process_time()
        run()
        return time.process_time() - start

    columns = []
    for patients in data.values():
        quarter = thesis(patients)
        methods = [
            *(quarter.iter_fit_calls(**method) for method in ALGORITHMS.values()),
            thesis(patients, 1).iter_fit_calls(),
        ]
        means = np.mean([list(map(measure_cpu_seconds, runs)) for runs in zip(*methods, strict=True)], axis=0)
        columns.append([f"{1000 * mean:.1f} ms, {mean / means[0]:.1f}x" for mean in means])
    return format_table(
        ["Fit", *data], zip([*ALGORITHMS, "As the first, at 256 x 360"], *columns, strict=True)
    )


def compare_training_options(patients: Patients) -> str:
    setups = {
        "`--features intensity`": full(patients),
        "with `--average median`": full(patients, average="median"),
        "`--features gaussianised`": full(patients, "gaussianised"),
        "`--features radon`": full(patients, "radon"),
    }
    return _format_results({name: setup.compute_scores() for name, setup in setups.items()})
