"""What each kind of adapter has in weights, and costs in arithmetic and memory beyond a LoRA."""

from tinct_core.config.job import Method
from tinct_core.models.adapters import has_thin_factors, kronecker_groups
from tinct_core.models.profile import Layer
from tinct_core.planner.devices import DeviceSpec

HOST_COST = {"dora": 2.0, "loha": 2.0, "lokr": 1.5}
"""The host's time to launch a layer's kernels, as a multiple of a LoRA's."""
PASSES = 3
"""An adapter's FLOPs in training, as a multiple of its forward FLOPs: its input and its weights get gradients."""


def fuses_adapters(device_spec: DeviceSpec) -> bool:
    """Tells whether adapters run in Tinct's layers on this device. After a failed self-test they run in peft's."""
    return "fused_adapters" not in device_spec.failed_paths


def adapter_weights(method: Method, layer: Layer) -> int:
    rank = _rank(method, layer)
    if method.kind != "lokr":
        return rank * (layer.inputs + layer.outputs) * (2 if method.kind == "loha" else 1)
    rows, columns, is_whole = _first_factor(method, layer)
    outputs, inputs = layer.outputs // rows, layer.inputs // columns
    return rows * columns + (outputs * inputs if is_whole else rank * (outputs + inputs))


def added_flops(method: Method, layer: Layer, *, fused: bool) -> int:
    """Returns a LoHa's or a LoKr's FLOPs for one token, forward and backward. The other kinds' are too few to count."""
    if method.kind not in ("loha", "lokr"):
        return 0
    rank, products = _rank(method, layer), layer.weights
    if fused and method.kind == "loha":
        products = min(products, rank**2 * (layer.inputs + layer.outputs))
    elif fused:
        rows, columns, is_whole = _first_factor(method, layer)
        whole = layer.weights // columns + rows * layer.inputs
        products = whole if is_whole else rank * (layer.inputs + rows * columns + layer.outputs)
    return PASSES * 2 * products


def saved_values(method: Method, layer: Layer, *, fused: bool) -> float:
    """Returns how many more values than a LoRA it saves for the backward pass, for one token."""
    if method.kind == "dora":
        return layer.outputs * (1 if fused else 2.5)
    rank = _rank(method, layer)
    return rank**2 * (fused and method.kind == "loha" and has_thin_factors(rank, layer.inputs, layer.outputs))


def saved_weights(method: Method, layer: Layer, *, fused: bool) -> float:
    """Returns how many values it saves whatever the number of tokens. peft's layers save whole matrices."""
    if fused:
        return adapter_weights(method, layer) * (method.kind == "lokr")  # Its cast factors can be large.
    return {"lora": 0, "dora": 1.5}.get(method.kind, 1) * layer.weights


def _rank(method: Method, layer: Layer) -> int:
    return method.conv_rank if method.conv_rank and layer.inputs > layer.shape[1] else method.rank


def _first_factor(method: Method, layer: Layer) -> tuple[int, int, bool]:
    """Returns the rows and columns of a LoKr's first factor, and whether its second is whole."""
    outputs, channels = layer.shape[:2]
    rows, columns = kronecker_groups(outputs, method.factor), kronecker_groups(channels, method.factor)
    return rows, columns, _rank(method, layer) >= max(outputs // rows, channels // columns) / 2
