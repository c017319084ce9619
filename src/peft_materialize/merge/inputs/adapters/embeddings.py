"""Binds the tensors that an adapter saves whole, its trained token rows and its new sizes, under weight tying."""

import dataclasses

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.tensors.dtypes import FLOATS, Shape
from peft_materialize.formats.tensors.sources import Source, same_values, transposed
from peft_materialize.merge.inputs.roles import ADAPTER_CONFIG, NEW_EMBEDDINGS
from peft_materialize.merge.inputs.tokenizer import tokenizer_size
from peft_materialize.merge.inputs.trainers import ADAPTER_WEIGHTS

from .binding import Binding, Rows
from .config import ends_with
from .keys import module_name, parameter_name
from .lora import shapes_differ


def vocabulary_parameters(layout: Layout) -> set[str]:
    """Return the parameters that have a row for each token: the embedding, the head and their ties."""
    names = (f"{layout.input_embedding}.weight", f"{layout.output_embedding}.weight", f"{layout.output_embedding}.bias")
    return {tied for name in names if name in layout.shapes for tied in layout.tied_with(name)}


def _refuse(binding: Binding, cause: str, hint: str) -> MaterializeError:
    return MaterializeError(f"{binding.adapter.files.label}: {cause}", hint)


def _is_in_place(key: str) -> bool:
    return ".original_module." in key or ".base_layer." in key


def _is_copy(binding: Binding, key: str) -> bool:
    """`modules_to_save` trains a copy of a module, which no longer shares its weights."""
    if _is_in_place(key):
        return False
    # PEFT matches the bare end of a module's name here.
    holders = [parameter_name(key).rsplit(".", depth)[0] for depth in range(1, key.count(".") + 1)]
    saved = tuple(binding.adapter.config.get("modules_to_save", []))
    return ".modules_to_save." in key or any(holder.endswith(saved) for holder in holders)


def bind_saved(binding: Binding, whole: dict[str, str]) -> None:
    """Fill in `binding.saved`. `whole` maps the key of each tensor that was saved whole to its parameter."""
    adapter = binding.adapter
    copies: dict[str, str] = {}  # parameter -> the key of its trained copy
    in_place: dict[str, str] = {}  # parameter -> the key of the model's own tensor
    for key, parameter in whole.items():
        _check_saved(binding, key, parameter)
        keys = copies if _is_copy(binding, key) else in_place
        first = keys.setdefault(parameter, key)
        if not same_values(adapter.tensors[first], adapter.tensors[key]):
            both = f"{adapter.spelled(first)} and {adapter.spelled(key)}"
            raise _refuse(binding, f"{both} give {parameter} different values", "skip one of them with --ignore-keys")
    chosen = in_place | copies
    if adapter.files.config is None:
        _refuse_one_end_of_a_tie(binding, chosen)
    # A tied parameter that was not saved itself has the value saved for the matrix that it shares.
    shared = chosen.copy() if adapter.config.ensures_tying_of() == "modules_to_save" else in_place
    for parameter, key in shared.items():
        for tied in binding.layout.tied_with(parameter):
            chosen.setdefault(tied, key)
    binding.saved = {parameter: adapter.tensors[key] for parameter, key in chosen.items()}


def _check_saved(binding: Binding, key: str, parameter: str) -> None:
    """Refuse a tensor that does not fit its parameter. Only the vocabulary may have another number of rows."""
    adapter = binding.adapter
    layout = binding.layout
    shape = adapter.tensors[key].shape
    expected = layout.shapes[parameter]
    if shape != expected:
        is_resized = bool(shape) and shape[1:] == expected[1:] and parameter in vocabulary_parameters(layout)
        if not is_resized:
            raise shapes_differ(adapter, key, shape, parameter, expected)
    if adapter.spelled(key) in adapter.unpacked and layout.modules[parameter.rpartition(".")[0]] == "conv1d":
        raise _refuse(binding, f"{adapter.spelled(key)} is a quantized Conv1D", "skip it with --ignore-keys")


def _refuse_one_end_of_a_tie(binding: Binding, chosen: dict[str, str]) -> None:
    """Only a config says whether such a tensor was trained as a copy, or for all that share it."""
    for parameter, key in chosen.items():
        group = binding.layout.tied_with(parameter)
        is_own_copy = ".modules_to_save." in key and parameter != group[0]  # a shared one has the group's first name
        absent = [name for name in group if name not in chosen]
        if absent and not _is_in_place(key) and not is_own_copy:
            raise _refuse(
                binding,
                f"it saves {parameter}, and does not show whether the tied {absent[0]} was trained with it",
                f"put it in a folder as {ADAPTER_WEIGHTS[0]}, beside the {ADAPTER_CONFIG} of its run",
            )


def bind_rows(binding: Binding, tokens: dict[str, str]) -> None:
    """Fill in `binding.rows`. `tokens` maps the key of each tensor of trainable tokens to its module."""
    adapter = binding.adapter
    for key, module in tokens.items():
        indices = _token_indices(binding, key, module)
        if not indices:
            raise _refuse(binding, f"its config gives no token ids for {adapter.spelled(key)}", "use that run's config")
        _add_rows(binding, f"{module}.weight", key, indices, adapter.tensors[key])
    _share_rows(binding)
    _bind_new_embeddings(binding)


def _token_indices(binding: Binding, key: str, module: str) -> list[int] | None:
    """The config lists the ids once for all, or for each module. A module without its own has those of its tie."""
    config = binding.adapter.config
    stated: list[int] | dict[str, list[int]] | None = config.get("trainable_token_indices") or config.get(
        "token_indices"
    )
    if not isinstance(stated, dict):
        return stated
    for name, indices in stated.items():
        if module_name(key).endswith(name) or ends_with(module, [name]):
            return indices
    tied = binding.layout.tied_with(f"{module}.weight")
    for name, indices in stated.items():
        if any(ends_with(other, [f"{name}.weight"]) for other in tied):
            return indices
    return None


def _share_rows(binding: Binding) -> None:
    """PEFT gives the input embedding's rows to all that the config ties to it, unless one has other token ids."""
    embedding = f"{binding.layout.input_embedding}.weight"
    rows = binding.rows.get(embedding)
    if not rows or not binding.layout.states_tying:
        return
    group = binding.layout.tied_with(embedding)
    if any(binding.rows.get(tied, rows).indices != rows.indices for tied in group):
        return
    for tied in group:
        if not binding.adapter.config.saves_whole(tied):
            binding.rows.setdefault(tied, rows)


def _add_rows(binding: Binding, parameter: str, key: str, indices: list[int], values: Source) -> None:
    shape = binding.layout.shapes.get(parameter, ())
    if len(shape) != 2 or values.shape != (len(indices), shape[1]) or values.dtype not in FLOATS:
        raise shapes_differ(binding.adapter, key, values.shape, parameter, (len(indices), *shape[1:]))
    if parameter in binding.rows or len(set(indices)) < len(indices):
        raise _refuse(binding, f"a row of {parameter} is given twice", "save the adapter again")
    binding.rows[parameter] = Rows(indices, values)


def _bind_new_embeddings(binding: Binding) -> None:
    """The file holds the rows of the added tokens, which follow the base's."""
    layout = binding.layout
    new_rows = binding.adapter.new_rows
    modules = {"input_embeddings": layout.input_embedding, "output_embeddings": layout.output_embedding}
    for key, values in new_rows.items():
        if not modules.get(key) or len(values.shape) != 2:
            raise _refuse(binding, f"{key} in {NEW_EMBEDDINGS} matches nothing in the base", "check the base")
        start = layout.shapes[f"{modules[key]}.weight"][0]
        end = start + values.shape[0]
        tokens = tokenizer_size(binding.adapter.files.side_files)
        if tokens not in (None, end):
            raise _refuse(
                binding,
                f"{NEW_EMBEDDINGS} would make {end} rows, but the tokenizer has {tokens}: their ids are unknown",
                "save the whole embedding, with modules_to_save or save_embedding_layers=True",
            )
        _add_rows(binding, f"{modules[key]}.weight", key, list(range(start, end)), values)
    for key in new_rows:
        for tied in layout.tied_with(f"{modules[key]}.weight"):
            binding.rows.setdefault(tied, binding.rows[f"{modules[key]}.weight"])


def new_vocabulary(binding: Binding) -> int | None:
    """Return the size that the adapter gives the vocabulary, or None if that is the model's own."""
    shapes = binding.layout.shapes
    parameters = vocabulary_parameters(binding.layout)
    saved = {name: binding.saved[name].shape[0] for name in parameters & binding.saved.keys()}
    needed = {name: max(shapes[name][0], max(rows.indices) + 1) for name, rows in binding.rows.items()}
    sizes = saved or {name: needed[name] for name in parameters & needed.keys()}
    if all(size == shapes[name][0] for name, size in sizes.items()):  # an embedding may have more rows than its head
        return None
    distinct = sorted(set(saved.values()))
    if len(distinct) > 1:
        raise _refuse(binding, f"the shapes differ: it saves vocabularies of {distinct}", "save it again")
    return max(sizes.values())


def bind_sizes(binding: Binding, before: Layout) -> None:
    """Fill in `binding.resized`, and check the adapter's tensors against the new sizes.

    `before` is the model that the adapter was applied to.
    """
    layout = binding.layout
    if layout is not before:
        binding.resized = _resized_parameters(layout, before)
    _refuse_unsaved_values(binding)
    for parameter, rows in binding.rows.items():
        last = max(rows.indices)
        size = layout.shapes[parameter][0]
        if last >= size:
            raise _refuse(binding, f"token {last} is past the {size} rows of {parameter}", "check the base")
    for parameter, source in binding.saved.items():
        if source.shape != layout.shapes[parameter]:
            raise shapes_differ(binding.adapter, parameter, source.shape, parameter, layout.shapes[parameter])


def _resized_parameters(layout: Layout, before: Layout) -> dict[str, int]:
    """Return each parameter that is new or has another shape, with the number of rows that it keeps."""
    old_shapes = _old_shapes(layout, before)
    vocabulary = vocabulary_parameters(layout)
    resized = {}
    for parameter, shape in layout.shapes.items():
        old = old_shapes.get(parameter)
        if old == shape or parameter in layout.rearranged_on_load:
            continue
        if old and ends_with(parameter, ["final_logits_bias"]):  # (1, vocabulary), and padded with zeros
            resized[parameter] = 1
        elif old and parameter in vocabulary:
            resized[parameter] = min(old[0], shape[0])
        else:
            resized[parameter] = 0
    return resized


def _old_shapes(layout: Layout, before: Layout) -> dict[str, Shape]:
    """Return the shape that each parameter had. Another class has other names, so the files' tensors link the two."""
    if layout.architecture == before.architecture:
        return before.shapes
    of_stored = {
        layout.placements[name].parameter: before.shapes[placement.parameter]
        for name, placement in before.placements.items()
        if name in layout.placements
    }
    shapes = {}
    for parameter, shape in layout.shapes.items():
        stored = [name for name in layout.tied_with(parameter) if name in layout.stored_as]
        if stored:
            shapes[parameter] = of_stored.get(stored[0], shape)
    return shapes


def _refuse_unsaved_values(binding: Binding) -> None:
    """Each value that the base lacks must come from the adapter, since training started it at random."""
    for parameter, kept in binding.resized.items():
        given = set(binding.rows[parameter].indices) if parameter in binding.rows else set()
        total = next(iter(binding.layout.shapes[parameter]), 1)
        if parameter in binding.saved or given.issuperset(range(kept, total)):
            continue
        what = f"the {total - kept} new rows of {parameter}" if kept else f"{parameter}, which the base lacks,"
        raise _refuse(
            binding,
            f"{what} started at random in training and went unsaved",
            "add that module to modules_to_save, or pass the resized or prepared model as --base",
        )


def share_tied_lora(binding: Binding) -> None:
    """Give the head the embedding's LoRA where `ensure_weight_tying` applies, whether or not it was saved for both."""
    layout = binding.layout
    embedding = f"{layout.input_embedding}.weight"
    lora = binding.loras.get(embedding)
    if binding.adapter.config.ensures_tying_of() != "target_modules" or lora is None or lora.magnitude:
        return
    as_head = dataclasses.replace(lora, a=transposed(lora.b), b=transposed(lora.a), kind="linear", transposed=False)
    for tied in set(layout.tied_with(embedding)) - binding.loras.keys():
        is_embedding = layout.modules[tied.removesuffix(".weight")] == "embedding"
        binding.loras[tied] = lora if is_embedding else as_head
