"""Left-ventricle contours and ejection fraction from echocardiography cine loops, on PyTorch.

Research software, not a medical device. Exports are imported lazily, to keep start-up fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # "as" tells a type checker that the name is exported
    from echotorch.batch.run import run_batch as run_batch
    from echotorch.clinical.analysis import analyze as analyze
    from echotorch.clinical.biplane import Biplane as Biplane
    from echotorch.clinical.biplane import biplane as biplane
    from echotorch.core.cine import Cine as Cine
    from echotorch.core.errors import DeviceError as DeviceError
    from echotorch.core.errors import EchoTorchError as EchoTorchError
    from echotorch.core.errors import InputError as InputError
    from echotorch.core.errors import ModelError as ModelError
    from echotorch.core.errors import OutputError as OutputError
    from echotorch.core.measures import Beat as Beat
    from echotorch.core.reasons import Reason as Reason
    from echotorch.datasets.cine_dataset import CineDataset as CineDataset
    from echotorch.datasets.collation import collate_cines as collate_cines
    from echotorch.features.clustering import cluster as cluster
    from echotorch.features.descriptors import radon_descriptors as radon_descriptors
    from echotorch.io import read_cine as read_cine
    from echotorch.io.contours import Tracing as Tracing
    from echotorch.io.contours import read_contours as read_contours
    from echotorch.motion.registration import register as register
    from echotorch.motion.tracking import track as track
    from echotorch.motion.warping import align_similarity as align_similarity
    from echotorch.motion.warping import tps_warp as tps_warp
    from echotorch.report.export import write_results as write_results
    from echotorch.segmentation.export import export_model as export_model
    from echotorch.segmentation.model import Model as Model
    from echotorch.segmentation.result import Segmentation as Segmentation
    from echotorch.segmentation.storage import load_model as load_model
    from echotorch.segmentation.storage import save_model as save_model
    from echotorch.simulation import simulate as simulate
    from echotorch.stream.engine import Stream as Stream
    from echotorch.stream.engine import Update as Update
    from echotorch.stream.player import Player as Player
    from echotorch.training.build import train as train
    from echotorch.training.metrics import evaluate as evaluate
    from echotorch_kernels.compilation import compiled as compiled

_LAZY_EXPORTS = {
    "echotorch.core.errors": ("DeviceError", "EchoTorchError", "InputError", "ModelError", "OutputError"),
    "echotorch.batch.run": ("run_batch",),
    "echotorch.core.cine": ("Cine",),
    "echotorch.clinical.biplane": ("Biplane", "biplane"),
    "echotorch.clinical.analysis": ("analyze",),
    "echotorch.datasets.cine_dataset": ("CineDataset",),
    "echotorch.datasets.collation": ("collate_cines",),
    "echotorch.io": ("read_cine",),
    "echotorch.io.contours": ("Tracing", "read_contours"),
    "echotorch.motion.registration": ("register",),
    "echotorch.motion.tracking": ("track",),
    "echotorch.features.descriptors": ("radon_descriptors",),
    "echotorch.features.clustering": ("cluster",),
    "echotorch.report.export": ("write_results",),
    "echotorch.segmentation.export": ("export_model",),
    "echotorch.segmentation.model": ("Model",),
    "echotorch.segmentation.result": ("Segmentation",),
    "echotorch.core.measures": ("Beat",),
    "echotorch.core.reasons": ("Reason",),
    "echotorch.segmentation.storage": ("load_model", "save_model"),
    "echotorch.simulation": ("simulate",),
    "echotorch.stream.engine": ("Stream", "Update"),
    "echotorch.stream.player": ("Player",),
    "echotorch.training.build": ("train",),
    "echotorch.training.metrics": ("evaluate",),
    "echotorch.motion.warping": ("align_similarity", "tps_warp"),
    "echotorch_kernels.compilation": ("compiled",),
}

__all__ = sorted(name for names in _LAZY_EXPORTS.values() for name in names)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("echotorch")
    for module, names in _LAZY_EXPORTS.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'echotorch' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
