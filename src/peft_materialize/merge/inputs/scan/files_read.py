"""Lists the files that a merge of one checkpoint reads, for a sweep that has to keep them from being deleted."""

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.contents import files_in
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.locations.excerpt import Excerpt
from peft_materialize.common.locations.locate import folder_at
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.common.options.places import Place
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.formats.tensors.files import is_whole_weights_file
from peft_materialize.merge.inputs.adapters.extra_weights import TENSOR_SUFFIXES
from peft_materialize.merge.inputs.inventory import kind_of
from peft_materialize.merge.inputs.roles import Role

from .checkpoint import scan_adapter
from .full_model import scan_full_model
from .listing import STATE_DICT_NAME


def is_full_model(checkpoint: Place, adapter_name: str | None) -> bool:
    """Return whether a checkpoint holds a full model. One that cannot be read counts as an adapter."""
    try:
        return kind_of(folder_at(checkpoint, Progress()), adapter_name) == "model"
    except (OSError, MaterializeError):
        return False


def files_read(checkpoint: Place, recipe: Recipe) -> list[InputFile]:
    """Return the files that the checkpoint's merge reads. The list is empty until they are all there and whole."""
    try:
        if is_full_model(checkpoint, recipe.adapter_name):
            files = _files_of_model(checkpoint, recipe)
        else:
            files = _files_of_adapter(checkpoint, recipe)
    except (OSError, MaterializeError):
        return []
    return [file.whole if isinstance(file, Excerpt) else file for file in files]


def _files_of_model(place: Place, recipe: Recipe) -> list[InputFile]:
    model = scan_full_model(folder_at(place, Progress()), recipe).model
    model.read_state()
    return list(model.files.values())


def _files_of_adapter(place: Place, recipe: Recipe) -> list[InputFile]:
    checkpoint = scan_adapter(str(place), recipe, Progress())
    adapter = checkpoint.adapter
    adapter.read()
    if adapter.config:
        adapter.config.read_object()
    elif recipe.lora_alpha is None:
        return []
    files = list(files_in(adapter))
    if checkpoint.run.record:
        files.append(checkpoint.run.record)
    folders = [checkpoint.run.moved_base]
    if recipe.adapter and checkpoint.location:  # DPO's copy of its starting point, to compare a first stage with
        folders.append(Subfolder(checkpoint.location, "ref"))
    for folder in filter(None, folders):
        files += map(folder.open, folder.files)
    for entry in checkpoint.entries:  # their content decides their role
        if entry.file.role == Role.UNKNOWN and entry.leaf.endswith(TENSOR_SUFFIXES):
            file = entry.peek()
            if file and (is_whole_weights_file(file) or not STATE_DICT_NAME.fullmatch(entry.leaf)):
                files.append(file)
    return files
