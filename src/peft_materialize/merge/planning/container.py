"""Puts a part of a multimodal model that was trained alone, such as its text tower, back into the whole."""

import dataclasses
import re

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.architecture import configs
from peft_materialize.formats.architecture.layout import Layout, is_multimodal
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.tensors.sources import Tensors, same_values
from peft_materialize.merge.inputs.adapters.names import Names
from peft_materialize.merge.inputs.base import CONFIG, Base
from peft_materialize.merge.inputs.disk_names import part_of, whole_parameter, without_wrappers
from peft_materialize.merge.inputs.full_model import FullModel

from .run_config import compare_configs

_OTHER_TOWER = re.compile(r"vis(ion|ual)|audio|image|speech")
_HEAD = re.compile(r"Classification|QuestionAnswering")


def _part_configs(config: configs.Config) -> list[configs.Config]:
    parts = [value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict)]
    return [*parts, *(inner for part in parts for inner in _part_configs(part))]


def is_part_of(model: FullModel, base: Base) -> bool:
    """Return whether the model is a part of the base, by its config or else by its tensors. A classifier is none."""
    if not is_multimodal(base.config) or _HEAD.search(str(model.config.get("architectures"))):
        return False
    kind = model.config.get("model_type")
    if kind != base.config.get("model_type"):
        return any(kind == part.get("model_type") for part in _part_configs(base.config))
    if not configs.text_part(base.config) or any(map(_OTHER_TOWER.search, model.state)):
        return False
    return any(map(_OTHER_TOWER.search, base.weight_map or base.stored_tensors))


def _places_in(container: Layout, parameters: list[str]) -> dict[str, str | None]:
    """Return the name that each of the part's parameters has in the container, or None where it has none."""
    names = Names(container, [name.rpartition(".")[0] for name in parameters])
    found = {name: names.parameter(name) for name in parameters}
    if all(found.values()):
        return found
    holders = [
        module for module in container.modules if all(f"{module}.{name}" in container.shapes for name in parameters)
    ]
    return {name: f"{holders[0]}.{name}" for name in parameters} if len(holders) == 1 else found


def _trained_parameters(model: FullModel, container: Layout, container_type: object) -> Tensors:
    """Return the part's parameters by their names in the container."""
    config = model.config
    has_containers_config = config.get("model_type") == container_type
    if has_containers_config:
        state = without_wrappers(model.state)
        layout = declared_layout(config, None, state, model.remote_code(model.trusts_code))
        if state.keys() - layout.placements.keys():  # they have the names of the text model alone
            layout = declared_layout(configs.text_settings(config), None, state, None)
    else:
        state = model.tensors
        layout = declared_layout(config, None, state, model.remote_code(model.trusts_code))
    hint = "leave --base out to write the model as it is, or pass the container that it was taken from"
    places = _places_in(container, list(layout.stored_as))
    strays = [name for name in state if name not in layout.placements] + [name for name in places if not places[name]]
    strays += [name for name in layout.rearranged_on_load if name in places]
    if strays:
        raise MaterializeError(f"{model.label} is a part of the base, but its {strays[0]} has no place there", hint)
    lacking = [name for name in layout.shapes if not {*layout.tied_with(name)} & {*places, *layout.optional}]
    if has_containers_config and layout.text_tower:
        lacking = [name for name in lacking if name.startswith(f"{layout.text_tower}.")]
    if lacking:
        raise MaterializeError(f"{model.label} has no weights for {lacking[0]}", "save the whole state of that part")
    trained = {str(place): whole_parameter(name, state, layout) for name, place in places.items()}
    head = f"{layout.output_embedding}.weight"
    embedding = f"{layout.input_embedding}.weight"
    if head not in places and embedding in places and embedding in layout.tied_with(head):
        trained.setdefault(f"{container.output_embedding}.weight", trained[str(places[embedding])])
    return trained


def put_into(model: FullModel, base: Base) -> FullModel:
    """Return the whole container: the trained part, and the base's other tensors."""
    layout = declared_layout(base.config, None, base.tensors, base.remote_code(model.trusts_code))
    trained = _trained_parameters(model, layout, base.config.get("model_type"))
    tensors = dict(base.tensors)
    for name, placement in layout.placements.items():
        sources = [tied for tied in (placement.parameter, *layout.tied_with(placement.parameter)) if tied in trained]
        if not sources:
            continue
        if placement.parameter in layout.rearranged_on_load:
            raise MaterializeError(
                f"transformers rearranges {placement.parameter} when it loads {base.label}",
                "put the trained part into the container with transformers, and save that",
            )
        tensors[name] = part_of(trained[sources[0]], placement, base.tensors[name].shape)
    for parameter in trained.keys() - layout.stored_as.keys():  # a head that the base ties, and training may not have
        others = [tied for tied in layout.tied_with(parameter) if tied != parameter and tied in trained]
        if not any(same_values(trained[parameter], trained[tied]) for tied in others):
            on_disk = (name for name, placement in layout.published.items() if placement.parameter == parameter)
            tensors[next(on_disk, parameter)] = trained[parameter]
    whole = dataclasses.replace(model, configured_by=base.location)
    whole.side_files = model.side_files | {CONFIG: base.side_files[CONFIG]}
    return whole.rebuilt(_with_settings_of(model, base), tensors)


def _with_settings_of(model: FullModel, base: Base) -> configs.Config:
    """Return the base's config with the language model's settings, such as a longer context."""
    if model.config.get("model_type") not in (
        base.config.get("model_type"),
        configs.text_settings(base.config).get("model_type"),
    ):
        return base.config
    found = compare_configs(base.config, model.config)
    return configs.with_changes(configs.with_changes(base.config, found.unproven), found.carried)
