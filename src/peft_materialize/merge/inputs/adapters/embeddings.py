"""Tensors saved whole, trained token rows, new sizes, and what weight tying does to each of them."""

import dataclasses

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.sources import Source, same_values, transposed
from peft_materialize.merge.inputs.roles import ADAPTER_CONFIG, NEW_EMBEDDINGS
from peft_materialize.merge.inputs.tokenizer import tokenizer_size
from peft_materialize.merge.inputs.trainers import ADAPTER_WEIGHTS

from .binding import Binding, Rows
from .config import ends_with
from .keys import module_name, parameter_name
from .lora import shapes_differ


def vocabulary_parameters(layout: Layout) -> set[str]:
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
    adapter, layout = binding.adapter, binding.layout
    copies: dict[str, str] = {}
    in_place: dict[str, str] = {}
    vocabulary = vocabulary_parameters(layout)
    for key, parameter in whole.items():
        shape, expected = adapter.tensors[key].shape, layout.shapes[parameter]
        if shape != expected and not (parameter in vocabulary and shape[1:] == expected[1:] and shape):
            raise shapes_differ(adapter, key, shape, parameter, expected)
        if adapter.spelled(key) in adapter.unpacked and layout.modules[parameter.rpartition(".")[0]] == "conv1d":
            raise _refuse(binding, f"{adapter.spelled(key)} is a quantized Conv1D", "skip it with --ignore-keys")
        first = (copies if _is_copy(binding, key) else in_place).setdefault(parameter, key)
        if not same_values(adapter.tensors[first], adapter.tensors[key]):
            both = f"{adapter.spelled(first)} and {adapter.spelled(key)}"
            raise _refuse(binding, f"{both} give {parameter} different values", "skip one of them with --ignore-keys")
    chosen = in_place | copies
    if adapter.files.config is None:
        _refuse_one_end_of_a_tie(binding, chosen)
    # A tied parameter that was not saved itself has the value saved for the matrix that it shares.
    shared = in_place | (copies if adapter.config.ensures_tying_of() == "modules_to_save" else {})
    for parameter, key in shared.items():
        for tied in layout.tied_with(parameter):
            chosen.setdefault(tied, key)
    binding.saved = {parameter: adapter.tensors[key] for parameter, key in chosen.items()}


def _refuse_one_end_of_a_tie(binding: Binding, chosen: dict[str, str]) -> None:
    """Only a config says whether such a tensor was trained as a copy, or for all that share it."""
    for parameter, key in chosen.items():
        group = binding.layout.tied_with(parameter)
        own_copy = ".modules_to_save." in key and parameter != group[0]  # a shared one is listed under its first name
        if not _is_in_place(key) and not own_copy and (absent := [name for name in group if name not in chosen]):
            raise _refuse(
                binding,
                f"it saves {parameter}, and does not show whether the tied {absent[0]} was trained with it",
                f"put it in a folder as {ADAPTER_WEIGHTS[0]}, beside the {ADAPTER_CONFIG} of its run",
            )


def bind_rows(binding: Binding, tokens: dict[str, str]) -> None:
    adapter, layout = binding.adapter, binding.layout
    stated = adapter.config.get("trainable_token_indices") or adapter.config.get("token_indices")
    for key, module in tokens.items():
        indices = stated
        if isinstance(stated, dict):
            own = [ids for name, ids in stated.items() if module_name(key).endswith(name) or ends_with(module, [name])]
            shared = [
                ids
                for name, ids in stated.items()
                for other in layout.tied_with(f"{module}.weight")
                if ends_with(other, [f"{name}.weight"])
            ]
            indices = next(iter(own + shared), None)
        if not indices:
            raise _refuse(binding, f"its config gives no token ids for {adapter.spelled(key)}", "use that run's config")
        _add_rows(binding, f"{module}.weight", key, indices, adapter.tensors[key])
    _share_rows(binding)
    _bind_new_embeddings(binding)


def _share_rows(binding: Binding) -> None:
    """PEFT gives the input embedding's rows to all that the config ties to it, unless one has other token ids."""
    layout, source = binding.layout, f"{binding.layout.input_embedding}.weight"
    group, rows = layout.tied_with(source), binding.rows.get(source)
    if rows and layout.states_tying and all(binding.rows.get(tied, rows).indices == rows.indices for tied in group):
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
    layout, new_rows = binding.layout, binding.adapter.new_rows
    modules = {"input_embeddings": layout.input_embedding, "output_embeddings": layout.output_embedding}
    for key, values in new_rows.items():
        if not modules.get(key) or len(values.shape) != 2:
            raise _refuse(binding, f"{key} in {NEW_EMBEDDINGS} matches nothing in the base", "check the base")
        start = layout.shapes[f"{modules[key]}.weight"][0]
        end = start + values.shape[0]
        if (tokens := tokenizer_size(binding.adapter.files.side_files)) not in (None, end):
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
    """The size that the adapter gives the vocabulary, if not the model's own."""
    shapes, parameters = binding.layout.shapes, vocabulary_parameters(binding.layout)
    saved = {name: binding.saved[name].shape[0] for name in parameters & binding.saved.keys()}
    needed = {name: max(shapes[name][0], max(rows.indices) + 1) for name, rows in binding.rows.items()}
    sizes = saved or {name: needed[name] for name in parameters & needed.keys()}
    if all(size == shapes[name][0] for name, size in sizes.items()):  # an embedding may have more rows than its head
        return None
    if len(distinct := set(saved.values())) > 1:
        raise _refuse(binding, f"the shapes differ: it saves vocabularies of {sorted(distinct)}", "save it again")
    return max(sizes.values())


def bind_sizes(binding: Binding, before: Layout) -> None:
    """Each value that the base lacks must come from the adapter, since training started it at random."""
    layout = binding.layout
    if layout is not before:
        previous = {
            layout.placements[name].parameter: before.shapes[placed.parameter]
            for name, placed in before.placements.items()
            if name in layout.placements
        }
        same_class = layout.architecture == before.architecture
        for parameter, shape in layout.shapes.items():
            stored = [name for name in layout.tied_with(parameter) if name in layout.stored_as]
            old = before.shapes.get(parameter) if same_class else previous.get(stored[0], shape) if stored else None
            if old != shape and parameter not in layout.rearranged_on_load:
                keeps_rows = old and parameter in vocabulary_parameters(layout)
                binding.resized[parameter] = min(old[0], shape[0]) if old and keeps_rows else 0
                if old and ends_with(parameter, ["final_logits_bias"]):  # (1, vocabulary), and padded with zeros
                    binding.resized[parameter] = 1
    for parameter, kept in binding.resized.items():
        given = set(binding.rows[parameter].indices) if parameter in binding.rows else set()
        total = next(iter(layout.shapes[parameter]), 1)
        if parameter not in binding.saved and not all(row in given for row in range(kept, total)):
            what = f"the {total - kept} new rows of {parameter}" if kept else f"{parameter}, which the base lacks,"
            raise _refuse(
                binding,
                f"{what} started at random in training and went unsaved",
                "add that module to modules_to_save, or pass the resized or prepared model as --base",
            )
    for parameter, (indices, _) in binding.rows.items():
        if max(indices) >= (size := layout.shapes[parameter][0]):
            raise _refuse(binding, f"token {max(indices)} is past the {size} rows of {parameter}", "check the base")
    for parameter, source in binding.saved.items():
        if source.shape != layout.shapes[parameter]:
            raise shapes_differ(binding.adapter, parameter, source.shape, parameter, layout.shapes[parameter])


def share_tied_lora(binding: Binding) -> None:
    """Where `ensure_weight_tying` applies, the head has the embedding's LoRA, whether or not it was saved for both."""
    layout, source = binding.layout, f"{binding.layout.input_embedding}.weight"
    lora = binding.loras.get(source)
    if binding.adapter.config.ensures_tying_of() != "target_modules" or lora is None or lora.magnitude:
        return
    for tied in set(layout.tied_with(source)) - binding.loras.keys():
        is_embedding = layout.modules[tied.removesuffix(".weight")] == "embedding"
        as_head = dataclasses.replace(lora, a=transposed(lora.b), b=transposed(lora.a), kind="linear", transposed=False)
        binding.loras[tied] = lora if is_embedding else as_head
