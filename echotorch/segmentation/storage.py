"""Models on disk: one safetensors file, with everything but the tensors as JSON metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from echotorch.core.devices import resolve_device, translate_device_errors
from echotorch.core.errors import ModelError
from echotorch.core.views import get_landmark_count, parse_view
from echotorch.features.kinds import FIXED_FEATURES, get_feature_kind
from echotorch.features.learned import LearnedFeatures
from echotorch.features.network import load_networks
from echotorch.features.observation import Features
from echotorch.io.atomic import write_atomically
from echotorch.io.reader_utils import PathArgument
from echotorch.segmentation import stored_keys as keys
from echotorch.segmentation.atlas import Atlas, ViewModel
from echotorch.segmentation.model import Model
from echotorch.segmentation.quality.uncertainty import ErrorModel
from echotorch.segmentation.settings import Level, Settings
from echotorch.shape.cyclic import ShapeModel

FORMAT_VERSION = 3  # the one that is written; all before it are read too

BUNDLED_MODEL_PATH = Path(__file__).parents[1] / "models" / "camus.safetensors"


def _encode_fields(source: object, field_keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields of ``source`` under their stored keys."""
    return {key: getattr(source, field) for field, key in field_keys.items()}


def _decode_fields(stored: Mapping[str, Any], field_keys: Mapping[str, str]) -> dict[str, Any]:
    """Invert `_encode_fields`. A missing key leaves its field's default; an unknown one raises `KeyError`."""
    fields = {key: field for field, key in field_keys.items()}
    return {fields[key]: value for key, value in stored.items()}


def _encode_settings(settings: Settings) -> dict[str, Any]:
    stored = _encode_fields(settings, keys.SETTINGS_KEYS)
    stored[keys.SETTINGS_KEYS["levels"]] = [
        _encode_fields(level, keys.LEVEL_KEYS) for level in settings.levels
    ]
    if settings.errors is not None:
        stored[keys.SETTINGS_KEYS["errors"]] = _encode_fields(settings.errors, keys.ERROR_MODEL_KEYS)
    return stored


def _decode_settings(stored: Mapping[str, Any]) -> Settings:
    fields = _decode_fields(stored, keys.SETTINGS_KEYS)
    levels = [_decode_fields(level, keys.LEVEL_KEYS) for level in fields["levels"]]
    for level in levels:
        level["iterations"] = tuple(level["iterations"])
    fields["levels"] = tuple(Level(**level) for level in levels)
    if fields.get("errors"):
        fields["errors"] = ErrorModel(**_decode_fields(fields["errors"], keys.ERROR_MODEL_KEYS))
    return Settings(**fields)


def save_model(model: Model, path: PathArgument) -> None:
    """Write a model. Convolution weights are kept in 16 bits, and all else in 32.

    Args:
        model: as `train` or `load_model` gives it.
        path: a ``.safetensors`` file. It is replaced atomically.

    Examples:
        >>> model = et.load_model()
        >>> et.save_model(model, "copy.safetensors")
        >>> et.load_model("copy.safetensors").about == model.about
        True
    """
    groups: dict[str, dict[str, Tensor]] = {}
    for view, view_model in model.views.items():
        groups[view] = {"pose": view_model.pose}
        groups[f"{view}.shape"] = view_model.shape.to_tensors()
        for index, atlas in enumerate(view_model.atlases):
            groups[f"{view}.atlas{index}"] = _encode_fields(atlas, keys.ATLAS_KEYS)
    for name, network in zip(keys.NETWORK_GROUPS, model.features.networks, strict=False):
        state = network.state_dict()
        groups[name] = {key: value.half() if value.ndim == 4 else value for key, value in state.items()}
    tensors = {
        f"{group}/{key}": value.cpu().contiguous()
        for group, part in groups.items()
        for key, value in part.items()
        if value is not None
    }
    header = {
        "format_version": FORMAT_VERSION,
        "features": get_feature_kind(model.features),
        "views": list(model.views),
        "settings": _encode_settings(model.settings),
        "about": dict(model.about),
    }
    with write_atomically(path) as temporary:
        temporary.write_bytes(save(tensors, {"echotorch": json.dumps(header)}))


def _build_model(header: dict[str, Any], groups: dict[str, dict[str, Tensor]], device: torch.device) -> Model:
    features: Features
    if header["features"] == "learned":
        networks = load_networks(*(groups[name] for name in keys.NETWORK_GROUPS))
        features = LearnedFeatures(*(network.to(device) for network in networks))
    else:
        features = FIXED_FEATURES[header["features"]]().to(device)
    settings = _decode_settings(header["settings"])
    views = {}
    for view in header["views"]:
        shape = ShapeModel.from_tensors(groups[f"{view}.shape"], get_landmark_count(parse_view(view)))
        atlases = tuple(
            Atlas(**_decode_fields(groups[f"{view}.atlas{index}"], keys.ATLAS_KEYS))
            for index in range(len(settings.levels))
        )
        views[parse_view(view)] = ViewModel(shape, atlases, groups[view]["pose"])
    return Model(features, views, settings, header["about"])


def load_model(path: PathArgument | None = None, device: str | torch.device | None = None) -> Model:
    """Load a model. Its file holds tensors and JSON, and no code.

    Args:
        path: a file from `save_model` or ``echotorch train``; by default the bundled model.
        device: by default CUDA if it is available.

    Returns:
        The model, on that device.

    Examples:
        >>> et.load_model(device="cpu").device
        device(type='cpu')
    """
    path, target_device = Path(BUNDLED_MODEL_PATH if path is None else path), resolve_device(device)
    if not path.is_file():
        raise ModelError(f"{path}: there is no such model file")
    try:
        groups: dict[str, dict[str, Tensor]] = {}
        with safe_open(path, "pt") as file, translate_device_errors(target_device):
            header = json.loads((file.metadata() or {})["echotorch"])
            if header["format_version"] not in range(1, FORMAT_VERSION + 1):
                raise ModelError(f"{path}: model format {header['format_version']} needs a newer echotorch")
            for name in file.keys():  # noqa: SIM118
                group, key = name.split("/")
                groups.setdefault(group, {})[key] = file.get_tensor(name).to(target_device, copy=True)
            return _build_model(header, groups, target_device)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{path}: not an echotorch model, or a damaged one") from error
