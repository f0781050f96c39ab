"""Matplotlib figures of a model and of a fit (Casero 4.8, 5.5)."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from echotorch.core.errors import InputError, ModelError, OutputError
from echotorch.core.landmark_layout import LandmarkLayout
from echotorch.core.views import is_closed, parse_view
from echotorch.io.atomic import write_atomically
from echotorch.io.reader_utils import PathArgument
from echotorch.segmentation.atlas import ViewModel
from echotorch.segmentation.model import Model
from echotorch.shape.outline import outline
from echotorch.shape.phase import evaluate_fourier_series
from echotorch.shape.volume import compute_cavity_sizes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PHASES = {"ED": 0.0, "ES": 0.5}


def _create_figure(title: str, rows: int, columns: int, width: float = 2.4) -> tuple["Figure", Any]:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise OutputError("plots need Matplotlib: pip install 'echotorch[plots]'") from None
    figure = Figure(figsize=(max(width * columns, 5), 2.8 * rows + 0.4), layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns, squeeze=False)


def _get_view_model(model: Model, view: str) -> tuple[ViewModel, bool]:
    if (parsed_view := parse_view(view)) not in model.views:
        raise ModelError(f"the model has no {parsed_view} view, only {', '.join(model.views)}")
    return model.views[parsed_view], is_closed(parsed_view)


def _evaluate_series(series: Tensor, phases: Sequence[float]) -> Tensor:
    return evaluate_fourier_series(series.cpu(), torch.tensor(phases))


def _draw_shape(axes: Any, shape: Tensor, layout: LandmarkLayout, closed: bool, **style: Any) -> None:
    atrium = layout.get_atrium(shape)
    for contour in (*layout.get_ventricle(shape).chunk(2), *([] if atrium is None else [atrium])):
        line = outline(contour, closed)
        axes.plot(*(torch.cat([line, line[:1]]) if closed else line).T.numpy(), linewidth=1, **style)
    axes.set_aspect("equal")
    axes.yaxis.set_inverted(True)
    axes.set_axis_off()


def plot_modes(model: Model, view: str, modes: int = 4) -> "Figure":
    """Plot the mean shape at ED and ES, and at plus and minus three standard deviations along each mode.

    Args:
        model: the model to plot.
        view: one of its views, such as ``4ch``.
        modes: the number of leading modes.
    """
    view_model, closed = _get_view_model(model, view)
    all_modes = view_model.shape.modes.cpu()
    plotted_modes = all_modes[: max(modes, 1)]
    figure, grid = _create_figure(f"{view}: shape modes, -3 SD blue and +3 SD red", 2, len(plotted_modes))
    for row, (name, phase) in zip(grid, _PHASES.items(), strict=True):
        mean_shape = _evaluate_series(view_model.shape.series, [phase])[0]
        for number, (axes, mode) in enumerate(zip(row, plotted_modes, strict=True), 1):
            for deviation, colour in ((-3, "tab:blue"), (3, "tab:red"), (0, "black")):
                _draw_shape(
                    axes, mean_shape + deviation * mode, view_model.shape.layout, closed, color=colour
                )
            axes.set_title(f"{name}, mode {number} ({mode.square().sum() / all_modes.square().sum():.0%})")
    return figure


def plot_cycle(model: Model, view: str) -> "Figure":
    """Plot the mean shape of ``model`` for ``view`` through the cycle, and its cavity size against phase."""
    view_model, closed = _get_view_model(model, view)
    figure, ((left, right),) = _create_figure(f"{view}: the mean cycle", 1, 2, 3.6)
    phases = np.linspace(0, 1, 49).tolist()
    shapes = _evaluate_series(view_model.shape.series, phases)
    for phase, shape in zip(phases[:25:6], shapes[:25:6], strict=True):
        _draw_shape(left, shape, view_model.shape.layout, closed, color=(2 * phase, 0.2, 1 - 2 * phase))
    left.set_title("ED blue to ES red")
    endocardium, _ = view_model.shape.layout.get_ventricle(shapes).chunk(2, dim=1)
    sizes = compute_cavity_sizes(endocardium, closed)
    right.plot(phases, (100 * sizes / sizes[0]).numpy())
    right.set(xlabel="Phase", ylabel="Cavity, % of ED")
    return figure


def plot_atlas(model: Model, view: str) -> "Figure":
    """Plot each feature's average and standard deviation in the finest atlas of ``view``, at ED and ES."""
    view_model, closed = _get_view_model(model, view)
    atlas, phases = view_model.atlases[-1], list(_PHASES.values())
    maps = {
        "average": _evaluate_series(atlas.mean, phases),
        "SD": _evaluate_series(atlas.log_spread, phases).exp(),
    }
    points, shapes = _evaluate_series(atlas.points, phases), _evaluate_series(view_model.shape.series, phases)
    figure, grid = _create_figure(f"{view}: the atlas", atlas.mean.shape[1], 4, 2.6)
    for channel, row in enumerate(grid):
        for axes_pair, (name, values), colour_map in zip(
            row.reshape(2, 2), maps.items(), ("cividis", "magma"), strict=True
        ):
            limits = [float(limit) for limit in values[:, channel].aminmax()]
            for phase_index, (axes, label) in enumerate(zip(axes_pair, _PHASES, strict=True)):
                scatter = axes.scatter(
                    *points[phase_index].numpy(),
                    30,
                    values[phase_index, channel].numpy(),
                    marker="s",
                    cmap=colour_map,
                )
                scatter.set_clim(*limits)
                _draw_shape(axes, shapes[phase_index], view_model.shape.layout, closed, color="tab:cyan")
                axes.set_title(f"Feature {channel + 1}, {label} {name}")
            figure.colorbar(scatter, ax=list(axes_pair), shrink=0.7)
    return figure


def plot_convergence(trace: Sequence[tuple[str, Tensor]], title: str = "Convergence") -> "Figure":
    """Plot cost against iteration, with one line for each start or loop.

    Each solve has its own panel, because each step and level has a different cost function.

    Args:
        trace: the list passed to ``Model.segment(..., trace=trace)``: step names with costs (iterations, B).
        title: of the figure.
    """
    if not trace:
        raise InputError("the trace is empty: pass the list to Model.segment(..., trace=...) first")
    figure, (row,) = _create_figure(title, 1, len(trace))
    for axes, (step, costs) in zip(row, trace, strict=True):
        axes.plot(costs.cpu().numpy(), marker=".", linewidth=1)
        axes.set(title=step, xlabel="Iteration")
        axes.locator_params(axis="x", integer=True)
    row[0].set_ylabel("Cost")
    return figure


def model_plots(model: Model) -> dict[str, "Figure"]:
    """Return the modes, cycle and atlas figures of each view of ``model``, by names such as ``4ch-modes``."""
    plots = {"modes": plot_modes, "cycle": plot_cycle, "atlas": plot_atlas}
    return {f"{view}-{name}": plot(model, view) for view in model.views for name, plot in plots.items()}


def write_plots(
    figures: Mapping[str, "Figure"], output_directory: PathArgument, inputs: Iterable[PathArgument] = ()
) -> None:
    """Write each of ``figures`` to ``output_directory/NAME.png``. ``inputs`` are never overwritten."""
    inputs = list(inputs)
    for name, figure in figures.items():
        with write_atomically(Path(output_directory) / f"{name}.png", inputs) as temporary_path:
            figure.savefig(temporary_path, format="png")
