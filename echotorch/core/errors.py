"""Exceptions for failures that a user can cause and fix."""


class EchoTorchError(Exception):
    """Base class. The message is one line that names the cause.

    Examples:
        >>> try:
        ...     et.read_cine("missing.dcm")
        ... except et.EchoTorchError as error:
        ...     print(error)
        missing.dcm: ...
    """


class InputError(EchoTorchError):
    """A file, array or option cannot be used as given.

    Examples:
        >>> et.simulate("4ch", ejection_fraction=120)
        Traceback (most recent call last):
        echotorch.core.errors.InputError: ejection_fraction must be ...
    """


class OutputError(EchoTorchError):
    """A result cannot be written to the requested path.

    Examples:
        >>> et.save_model(et.load_model(), "loop.dcm/model.safetensors")  # the parent is a file
        Traceback (most recent call last):
        echotorch.core.errors.OutputError: ...
    """


class DeviceError(EchoTorchError):
    """The GPU or its driver failed, or memory ran out.

    Examples:
        >>> cine = et.read_cine("loop.dcm")
        >>> try:
        ...     result = et.load_model().segment(cine)
        ... except et.DeviceError:
        ...     result = et.load_model(device="cpu").segment(cine)
    """


class ModelError(EchoTorchError):
    """A model cannot be loaded or trained, or does not cover the request.

    Examples:
        >>> et.load_model("loop.dcm")
        Traceback (most recent call last):
        echotorch.core.errors.ModelError: loop.dcm...
    """
