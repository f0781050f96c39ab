"""The ``info`` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import echotorch as et
from echotorch.core.errors import InputError


def _describe_model(path: Path | None) -> dict[str, Any]:
    from echotorch.core.views import get_landmark_count
    from echotorch.features.kinds import get_feature_kind

    model = et.load_model(path, "cpu")
    properties: dict[str, Any] = {"features": get_feature_kind(model.features)}
    for view, view_model in model.views.items():
        term_count = int(view_model.shape.series.flatten(1).any(1).sum()) - 1
        mode_count = len(view_model.shape.modes)
        atrium = ", with the atrium" if view_model.shape.layout.has_atrium else ""
        properties[view] = (
            f"{get_landmark_count(view)} landmarks a contour{atrium}, "
            f"{mode_count} modes, harmonic terms: {term_count}"
        )
        if (textures := view_model.atlases[-1].textures) is not None:
            properties[view] += f", texture modes: {len(textures)}"
    if model.features.is_learned:
        properties["intervals"] = "calibrated" if model.settings.errors else "none"
    return properties | {key: value for key, value in model.about.items() if value is not None}


def _describe_loop(path: Path) -> dict[str, Any]:
    cine = et.read_cine(path)
    frame_count, height, width = cine.frames.shape
    return {
        "frames": f"{frame_count} of {width} x {height} pixels",
        "spacing": "unknown" if cine.spacing is None else f"{cine.spacing[0]:.4g} x {cine.spacing[1]:.4g} mm",
        "pixel aspect": f"{cine.aspect:.4g}",
        "calibrated regions": ", ".join(map(str, cine.regions)) or ("all" if cine.spacing else "none"),
        "painted colour": "none" if cine.flow is None else f"{cine.flow.mean():.1%} of the pixels",
        "duration": "unknown" if cine.times is None else f"{cine.times[-1]:.3g} s",
        "R waves": 0 if cine.r_waves is None else len(cine.r_waves),
        "declared ED, ES": "none" if cine.ed is None else f"{cine.ed}, {cine.es}",
        "notes": "; ".join(cine.notes) or "none",
    }


def _is_model(path: Path) -> bool:
    """Return whether ``path`` is a safetensors file: 8 bytes of header length, and then a JSON header."""
    from echotorch.io.reader_utils import translate_parser_errors

    if not path.is_file() and path.suffix.lower() != ".safetensors":
        return False
    with translate_parser_errors(path), path.open("rb") as file:
        return path.suffix.lower() == ".safetensors" or file.read(10)[8:] == b'{"'


def _write_model_plots(path: Path | None, loop: Path | None, output: Path) -> str:
    from echotorch.report.model_plots import model_plots, plot_convergence, write_plots
    from echotorch.segmentation.fit.fitter import Trace

    model = et.load_model(path, "cpu")
    figures, cine = model_plots(model), loop and et.read_cine(loop)
    for view in model.views:
        trace: Trace = []
        model.segment(cine or et.simulate(view).cine, view, trace=trace)
        title = f"{view}: a fit to {'the given' if loop else 'a simulated'} loop"
        figures[f"{view}-convergence"] = plot_convergence(trace, title)
    write_plots(figures, output, filter(None, (path, loop)))
    return f"{len(figures)} in {output}"


def run_info_command(
    path: Annotated[Path | None, Argument(help="A loop or a model. Default: this installation.")] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", help="Draw the model's modes, cycle, atlas and convergence in this directory."
        ),
    ] = None,
    loop: Annotated[
        Path | None, Option(help="The loop whose fit is drawn. Default: a simulated one.")
    ] = None,
) -> None:
    """Describe a loop, a model, or the installation and its bundled model."""
    if loop is not None and output is None:
        raise InputError("--loop is for the plots, so it needs -o")
    if output is not None and path is not None and not _is_model(path):
        raise InputError(f"{path}: -o draws a model, and this is not one")
    if path is not None:
        properties = _describe_model(path) if _is_model(path) else _describe_loop(path)
    else:
        import torch

        gpu_names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        properties = {
            "version": et.__version__,
            "torch": torch.__version__,
            "CUDA": ", ".join(gpu_names) or "no GPU",
        } | _describe_model(None)
    if output is not None:
        properties["plots"] = _write_model_plots(path, loop, output)
    for name, value in properties.items():
        print(f"{name}: {value}")
