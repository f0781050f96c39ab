"""Casero's claims about shape and texture models: their reconstruction error on test patients."""

from functools import partial

import numpy as np
import torch
from scipy import stats

from benchmarks.theses.patients import Patients
from benchmarks.theses.tables import format_comparison, format_table
from echotorch.core.errors import InputError
from echotorch.features.gaussianised import recover_clipped
from echotorch.shape.cyclic import align_cycles
from echotorch.shape.dimension import CRITERIA, choose_modes, landmark_errors
from echotorch.shape.gaussianisation import gaussianiser
from echotorch.shape.implicit import train_implicit_model
from echotorch.shape.kernel_pca import SIGMAS, Gaussian, Polynomial, kernel_pca
from echotorch.shape.pca import pca
from echotorch.shape.phase import evaluate_fourier_series, regress_on_phase
from echotorch_kernels import similarity, tps
from echotorch_kernels.sampling import sample

MODE_COUNTS = (2, 5, 10, 15)
HEADER = ["Model", *(f"{k} modes" for k in MODE_COUNTS)]
KERNELS = {f"Gaussian, `{rule}`": Gaussian(rule) for rule in SIGMAS} | {
    f"Polynomial, degree {degree}": Polynomial(degree) for degree in (2, 3)
}


def placed(patients: Patients, mean):
    """Yield each test patient's cycle aligned to the shape ``mean``, its phases, and its mm per unit."""
    for loop, example in zip(patients.scored, patients.test_examples, strict=True):
        shapes = example.shapes.double()
        pose = similarity.estimate(torch.as_tensor(mean).double(), shapes.mean(0))
        mm_per_unit = float(similarity.scale(pose)) * loop.cine.spacing[0]
        yield similarity.apply(similarity.invert(pose), shapes), example.phases, mm_per_unit


def training_shapes(patients: Patients):
    """Return the aligned shapes (N, P, 2) of all frames of the training ``patients``."""
    return torch.cat(align_cycles([example.shapes for example in patients.training_examples])).numpy()


def compute_errors(patients: Patients, mean, reconstruct):
    """Return the mean landmark errors in mm (modes, patients) of ``reconstruct(shapes, phases, k)``."""
    errors = []
    for shapes, phases, mm_per_unit in placed(patients, mean):
        residuals = [np.subtract(reconstruct(shapes, phases, k), shapes.numpy()) for k in MODE_COUNTS]
        errors.append([mm_per_unit * np.linalg.norm(residual, axis=2).mean() for residual in residuals])
    return np.transpose(errors)


def make_reconstructor(model, **options):
    """Return ``reconstruct(samples, phases, k)`` for a ``model`` that ignores the phase."""
    return lambda samples, _, k: model.samples(model.coefficients(samples)[:, :k], **options)


def criteria(patients: Patients) -> str:
    """Tabulate the mode count that each criterion chooses, and its error on the test ``patients``."""
    shapes, rows = training_shapes(patients), []
    at_ed = shapes[np.concatenate([example.phases for example in patients.training_examples]) == 0]
    endocardium, epicardium = np.split(at_ed, 2, 1)
    wall_thickness = np.median(np.linalg.norm(endocardium - epicardium, axis=2))
    model = pca(shapes)
    residual_errors = np.mean(
        [
            mm_per_unit * landmark_errors(model, s).mean(1)
            for s, _, mm_per_unit in placed(patients, model.mean)
        ],
        0,
    )
    choices = {f"`variance`, {fraction:.0%}": ("variance", fraction) for fraction in (0.95, 0.98)}
    choices |= {f"`{name}`": (name, 1) for name in CRITERIA if name != "variance"}
    for label, (name, fraction) in choices.items():
        try:
            k = choose_modes(shapes, name, share=fraction, tolerance=wall_thickness / 10)
        except InputError as error:
            rows.append([label, error, ""])
        else:
            rows.append([label, k, f"{residual_errors[k - 1]:.2f}"])
    return format_table(["Criterion", f"Modes, of {shapes[0].size}", "Error, mm"], rows)


def gaussianising(patients: Patients) -> str:
    """Tabulate the errors of PCA on raw, Gaussianised and standardised shapes."""
    shapes = training_shapes(patients)
    normal = gaussianiser(shapes)
    reconstruct_gaussianised = make_reconstructor(pca(normal.forward(shapes)))
    models = {
        "PCA": make_reconstructor(pca(shapes)),
        "Gaussianised": lambda samples, phases, k: normal.inverse(
            reconstruct_gaussianised(normal.forward(samples), phases, k)
        ),
        "Correlation matrix": make_reconstructor(pca(shapes, correlation=True)),
    }
    return format_comparison(
        HEADER, {name: compute_errors(patients, shapes.mean(0), m) for name, m in models.items()}, [3] * 4
    )


def in_time(patients: Patients) -> str:
    """Compare models of time, with coefficients per frame (5.14, 5.15) and per cycle (5.16)."""
    cycles, phases = zip(
        *((example.shapes, example.phases) for example in patients.training_examples), strict=True
    )
    shapes, times = torch.from_numpy(training_shapes(patients)), torch.cat(phases).double()
    series = regress_on_phase(times, shapes, 3)
    residual_model = pca(shapes - evaluate_fourier_series(series, times))
    implicit = train_implicit_model(cycles, phases, frames=2 if max(map(len, cycles)) == 2 else 16)

    def reconstruct_explicit(shapes, phases, k, whole_cycle=False):
        mean = evaluate_fourier_series(series, phases.double())
        coefficients = residual_model.coefficients(shapes - mean)[:, :k]
        return mean.numpy() + residual_model.samples(
            coefficients.mean(0, keepdims=True) if whole_cycle else coefficients
        )

    def reconstruct_implicit(shapes, phases, k, whole_cycle=False):
        return implicit.shapes(phases, implicit.coefficients(phases, shapes, k, whole_cycle))

    def compare_models(header, models):
        return format_comparison(
            header, {name: compute_errors(patients, series[0], m) for name, m in models.items()}
        )

    time_models = {"Explicit": reconstruct_explicit, "Implicit": reconstruct_implicit}
    whole_cycle_models = {name: partial(model, whole_cycle=True) for name, model in time_models.items()}
    per_frame_table = compare_models(
        ["Frame by frame", *HEADER[1:]], time_models | {"No time": make_reconstructor(pca(shapes))}
    )
    per_cycle_table = compare_models(["One set for the cycle", *HEADER[1:]], whole_cycle_models)
    return f"{per_frame_table}\n\n{per_cycle_table}"


def sample_textures(patients: Patients, recover: bool = False):
    """Return grey levels (L, N) across and beside the wall, for each training and each test patient."""
    mean = torch.from_numpy(training_shapes(patients).mean(0))
    inner, outer = mean.chunk(2)
    points = torch.lerp(inner, outer, torch.linspace(-0.75, 1.75, 11).double()[:, None, None]).flatten(0, 1)
    basis = tps.basis(mean, points).float()

    def sample_example(example):
        grey = recover_clipped(example.frames) if recover else np.float32(example.frames)
        positions = basis @ example.shapes * example.axes
        return sample(torch.from_numpy(grey)[:, None], positions, "border")[:, 0].double().numpy()

    return [list(map(sample_example, part)) for part in (patients.training_examples, patients.test_examples)]


def kernels(patients: Patients) -> str:
    """Compare kernels. Each uses the better of the one-step pre-image and 20 fixed-point iterations."""
    shapes, (training_textures, test_textures) = training_shapes(patients), sample_textures(patients)
    training_textures, split_indices = (
        np.concatenate(training_textures),
        np.cumsum([len(textures) for textures in test_textures])[:-1],
    )
    cycles, _, units = zip(*placed(patients, shapes.mean(0)), strict=True)
    test_shapes, greys = torch.cat(cycles).numpy(), np.concatenate(test_textures)

    def compute_shape_errors(reconstruct, k):
        distances = np.linalg.norm(reconstruct(test_shapes, None, k) - test_shapes, axis=2)
        return np.array([part.mean() for part in np.split(distances, split_indices)]) * units

    def compute_texture_errors(reconstruct, k):
        return np.array(
            [np.abs(part).mean() for part in np.split(reconstruct(greys, None, k) - greys, split_indices)]
        )

    measures = ((compute_shape_errors, shapes), (compute_texture_errors, training_textures))
    results = {
        "Linear": [score(make_reconstructor(pca(data)), k) for score, data in measures for k in (5, 15)]
    }
    for name, kernel in KERNELS.items():
        results[name] = []
        for score, data in measures:
            model = kernel_pca(data, 15, kernel)
            for k in (5, 15):
                candidates = [score(make_reconstructor(model, iterations=count), k) for count in (0, 20)]
                results[name].append(min(candidates, key=np.mean))
    header = ["Kernel", "Shape, 5 modes, mm", "15 modes", "Texture, 5 modes, grey levels", "15 modes"]
    return format_comparison(header, results, [2, 2, 1, 1])


def compare_clipping_recovery(patients: Patients) -> str:
    rows = []
    for recover in (False, True):
        training_textures, test_textures = map(np.concatenate, sample_textures(patients, recover))
        for name, values in {
            "As recorded": test_textures,
            "Gaussianised": gaussianiser(training_textures).forward(test_textures),
        }.items():
            moments = stats.skew(values).mean(), stats.kurtosis(values, fisher=False).mean()
            rows.append([name + ", clipped pixels recovered" * recover, *(f"{m:.2f}" for m in moments)])
    return format_table(["Grey levels", "Skewness (normal: 0)", "Kurtosis (normal: 3)"], rows)
