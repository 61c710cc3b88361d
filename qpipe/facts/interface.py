"""Works out the inputs and outputs that a spec asks a program to have."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from qpipe.errors import Key, UsageError, suggest
from qpipe.facts import Port
from qpipe.facts.model import Codes, ExportFacts
from qpipe.spec.interface_section import InputInterface, InterfaceSpec, PortInterface, key_of


class Ports(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]


def wanted(model: ExportFacts, interface: InterfaceSpec, io: str = "float") -> Ports:
    """Returns the ports, with no scales but a file's. `io` is the type of a real tensor that is given none."""
    ports = Ports(_side(model, "input", interface.inputs, io), _side(model, "output", interface.outputs, io))
    if model.quantized and (name := next((port.name for port in ports.inputs if port.mean), None)):
        hint = "normalise in the model before you quantize it, or give qpipe the float model"
        message = "a model that came quantized has no float weights to fold mean and std into"
        raise UsageError(message, hint=hint, key=("interface", "inputs", name))
    return ports


def _side(model: ExportFacts, side: str, settings: Mapping[str, PortInterface], io: str) -> list[Port]:
    ports = {port.label: port for port in getattr(model, f"{side}s")}
    keys = {name: key_of(f"{side}s", name, model.methods) for name in (*ports, *settings)}
    for name in settings:
        if name not in ports:
            raise UsageError(f'the model has no {side} "{name}"', hint=suggest(name, ports), key=keys[name])
    return [
        _port(x, settings.get(x.label, PortInterface()), io, keys[x.label], codes)
        for x, codes in zip(getattr(model, f"{side}s"), file_codes(model, side), strict=True)
    ]


def file_codes(model: ExportFacts, side: str) -> list[Codes | None]:
    """Gives the encoding of each input or output that is quantized in an imported file."""
    if not model.runtime:
        return [None] * len(getattr(model, f"{side}s"))
    ports = model.runtime.ports
    return list(ports.inputs.values()) if side == "input" else [codes for _, codes in ports.outputs]


def _port(port: Port, given: PortInterface, io: str, key: Key, codes: Codes | None) -> Port:
    changes: dict[str, Any] = {}
    if codes and given.dtype in (None, codes.dtype):
        changes |= dict(codes)
    elif "float" in port.dtype:
        changes["dtype"] = "float32" if (given.dtype or io) == "float" else given.dtype or io
    elif given.dtype not in (None, port.dtype):
        message = f'"{port.name}" is {port.dtype} in the model, so it cannot be {given.dtype} in the program'
        raise UsageError(message, hint="only real values can be given another type", key=(*key, "dtype"))
    if given.layout == "channels-last":
        if len(port.shape) < 3:
            message = f'"{port.name}" has the shape {port.shape}, in which axis 1 cannot move to the end'
            raise UsageError(message, hint="remove the layout", key=(*key, "layout"))
        changes["layout"] = given.layout
    if isinstance(given, InputInterface) and (given.mean or given.std):
        changes |= _normalization(port, {"mean": given.mean or [0.0], "std": given.std or [1.0]}, key)
    return (port.with_axis_moved(1, -1) if "layout" in changes else port).model_copy(update=changes)


def _normalization(port: Port, values: dict[str, list[float]], key: Key) -> dict[str, list[float]]:
    if "float" not in port.dtype:
        hint = "the model takes whole numbers, so it has to normalise them itself"
        raise UsageError(f'"{port.name}" is {port.dtype}, and cannot be given normalised pixels', hint=hint, key=key)
    channels = port.shape[1] if len(port.shape) > 1 else 1
    for name, given in values.items():
        if len(given) not in (1, channels):
            message = f'{name} has {len(given)} values, and axis 1 of "{port.name}" has {channels} channels'
            raise UsageError(message, hint="give one value, or one for each channel", key=(*key, name))
        if max(map(abs, given)) > 1:
            hint = "the program computes (x / 255 - mean) / std, so divide values for 0 to 255 by 255"
            raise UsageError(f"{name} is {given}, and pixels go from 0 to 1 there", hint=hint, key=(*key, name))
    return values
