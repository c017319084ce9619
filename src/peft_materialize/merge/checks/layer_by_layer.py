"""A decoder in fp32 that holds one layer at a time, and reads it from disk as the forward pass gets there.

Every large weight is a placeholder of NaN that takes no memory, so one that is used unread cannot pass a check.
"""

import functools
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from peft_materialize.formats.architecture.introspect import model_class
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.tensors.sources import Source
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.ties import BaseLayouts

_HEAD_VALUES = 1 << 23  # read at a time


def can_read_by_layer(config: dict[str, Any], layout: Layout) -> bool:
    """Return whether the model is one of transformers' own decoders, whose parameters can be read from its files."""
    is_decoder = (layout.architecture or "").endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    is_plain = not (layout.rearranged_on_load or config.get("is_encoder_decoder") or "auto_map" in config)
    return is_decoder and is_plain


def placeholder(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return a tensor of NaN that takes no memory, whatever its shape."""
    return torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a tensor to another dtype. A placeholder stays a placeholder."""
    is_placeholder = values.numel() > 1 and not any(values.stride())
    if is_placeholder:
        return placeholder(values.shape, dtype)
    return values.to(dtype)


def load_by_layer(base: Base, config: dict[str, Any]) -> Any:
    """Build the model with placeholders, and hook it so that a forward pass reads each layer's weights from `base`."""
    layout = BaseLayouts(base, trust_remote_code=False).of(config)
    found = model_class(config, None, None)
    assert found
    model_type, model_config = found
    with init_empty_weights(include_buffers=False):
        model = model_type._from_config(model_config, dtype=torch.float32)
    model.reads_layers_from_disk = True
    reader = _Reader(base, layout)
    for name, buffer in model.named_buffers():
        if name in layout.stored_as:
            buffer.copy_(reader.whole(name, buffer.dtype))
    for holder in model.modules():
        for leaf, parameter in list(holder.named_parameters(recurse=False)):
            setattr(holder, leaf, nn.Parameter(placeholder(parameter.shape, torch.float32), requires_grad=False))
    _add_read_hooks(model, "", reader, set(model._no_split_modules or ()))
    return model.eval()


def _add_read_hooks(module: nn.Module, name: str, reader: "_Reader", layer_classes: set[str]) -> None:
    """Make each layer, the embedding and the head read their weights on use. All other weights are read now."""
    prefix = f"{name}." if name else ""
    if type(module).__name__ in layer_classes:
        # These objects stay the same when PEFT wraps their modules.
        parameters = {prefix + own: parameter for own, parameter in module.named_parameters()}
        module.register_forward_pre_hook(lambda *_: reader.fill(parameters))
        module.register_forward_hook(lambda *_: _free(parameters))
    elif isinstance(module, nn.Embedding) and name == reader.layout.input_embedding:
        module.padding_idx = None  # it only matters to gradients, and would lie outside the few rows that are read
        module.register_forward_pre_hook(functools.partial(_read_embedding_rows, reader.source(f"{prefix}weight")))
    elif type(module) is nn.Linear and name == reader.layout.output_embedding:
        if module.bias is not None:
            reader.fill({f"{prefix}bias": module.bias})
        module.forward = functools.partial(_run_head_in_pieces, module, reader.source(f"{prefix}weight"))  # type: ignore[method-assign]
    else:
        reader.fill({prefix + own: parameter for own, parameter in module.named_parameters(recurse=False)})
        for own, child in module.named_children():
            _add_read_hooks(child, prefix + own, reader, layer_classes)


def _free(parameters: dict[str, nn.Parameter]) -> None:
    for parameter in parameters.values():
        parameter.data = placeholder(parameter.shape, parameter.dtype)


def _read_embedding_rows(source: Source, embedding: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    """Give the embedding just the rows of these ids, and return the ids as indices into them."""
    ids, indices = inputs[0].unique(return_inverse=True)
    width = source.shape[1]
    rows = [source.read(index * width, (index + 1) * width) for index in ids.tolist()]
    embedding.weight.data = torch.stack(rows).to(embedding.weight.dtype)
    result: Tensor = indices
    return result


def _run_head_in_pieces(head: nn.Linear, source: Source, hidden: Tensor) -> Tensor:
    """Compute the logits from a few of the head's rows at a time."""
    count, width = source.shape
    logits = hidden.new_empty((*hidden.shape[:-1], count))
    step = max(1, _HEAD_VALUES // width)
    for row in range(0, count, step):
        rows = source.read(row * width, min(row + step, count) * width).view(-1, width)
        logits[..., row : row + step] = nn.functional.linear(hidden, rows.to(hidden.dtype))
    if head.bias is not None:
        logits += head.bias
    return logits


class _Reader:
    """Puts parameters together from a model's tensors on disk."""

    def __init__(self, base: Base, layout: Layout) -> None:
        self._tensors = base.tensors
        self.layout = layout

    def _stored_as(self, parameter: str) -> list[str]:
        """Return the names of the tensors on disk that hold the parameter, or one that it is tied to."""
        for owner in (parameter, *self.layout.tied_with(parameter)):
            if owner in self.layout.stored_as:
                return self.layout.stored_as[owner]
        return []

    def source(self, parameter: str) -> Source:
        """Return the one tensor on disk that holds the parameter."""
        [name] = self._stored_as(parameter)
        return self._tensors[name]

    def whole(self, parameter: str, dtype: torch.dtype) -> Tensor:
        """Read a parameter, from all the tensors that it is stored as."""
        values = torch.full(self.layout.shapes[parameter], torch.nan, dtype=dtype, device="cpu")
        for name in self._stored_as(parameter):
            placement = self.layout.placements[name]
            part = self._tensors[name].load()
            if placement.whole:
                values.copy_(part)
            elif placement.transposed:
                values.copy_(part.transpose(-1, -2))
            else:
                start = ((placement.expert or 0) * values.shape[-2] + placement.row) * values.shape[-1]
                values.view(-1)[start : start + part.numel()] = part.view(-1)
        return values

    def fill(self, parameters: dict[str, nn.Parameter]) -> None:
        """Give each of these parameters its values."""
        for name, parameter in parameters.items():
            parameter.data = self.whole(name, parameter.dtype)
