"""Chooses which files of a model's folder travel with its weights.

Only what a loader reads is copied, so logs, data, a trainer's arguments and secrets stay behind. That is:

- the files that transformers, vLLM and sentence-transformers look for by name,
- the model's own code, which its configs name under `auto_map`, and the modules that this code imports,
- any other file whose name one of those configs or modules spells out.

The card and the licence travel too. They are kept apart, because they are no part of the model's identity.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.text import CONFIG_LIMIT
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.common.locations.side_files import (
    PROCESSOR,
    holds_weights,
    is_card_or_licence,
    is_usual_model_file,
)

MODULES = "modules.json"  # sentence-transformers lists the layers that follow the transformer here
_SENTENCE_SETTINGS = re.compile(r"(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json")
_SENTENCE_LAYER = re.compile(r"\d+_(Pooling|Normalize|Dense)")
# Mistral's own config, settings of vLLM's loaders, audio models' extra settings, and an omni model's voices.
_OTHER_LOADED = re.compile(
    r"(params|speaker_embeddings_path|(hf_quant|torchao|sparse_attention|audio_tokenizer)_config)\.json|spk_dict\.pt"
)
_PART_FOLDER = re.compile(r"additional_chat_templates|custom_generate|\w*tokenizer")
_FILE_OF_PART = re.compile(
    r"\w*config\.json|(pytorch_)?model[\w-]*\.(safetensors|bin)(\.index\.json)?|generate\.py|requirements\.txt"
)
# Second copies of the weights, and training state. These never travel, even if the model's code names them.
_COPIES_AND_STATE = re.compile(
    r"((pytorch_|tf_|flax_|rust_)?model|consolidated|adapter|optim|scheduler|rng_state|scaler|training_args).*"
    r"|.*\.(gguf|ggml|h5|msgpack|onnx|onnx_data|ot|tflite|distcp|nemo|pb)"
)
# The output gets its own manifest and quantization settings. The rest is what a trainer writes about its run.
_NEVER_NAMED = re.compile(
    r"merge_manifest\.json|quant(ize|ization)?_config\.json|(training_)?args\.(json|ya?ml)|trainer_state\.json|.*\.env"
)
_QUOTED = re.compile(r"""["']([^"'\s]{1,200})["']""")
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([.\w]+)[ \t]+)?import[ \t]+(\([^)]*\)|[^\n#]*)", re.MULTILINE)
_NAMED_CLASS = re.compile(r"(?:.*--)?(\w+)\.[A-Z]\w*")  # "modeling_phi.PhiModel", maybe after "owner/repo--"
_SHOWN = 12


def is_sentence_layer_file(name: str) -> bool:
    """Return whether a side file is one of sentence-transformers' own, such as `1_Pooling/config.json`."""
    return bool(_SENTENCE_SETTINGS.fullmatch(name) or re.match(r"\d+_\w+/", name))


def is_loaded_by_name(name: str) -> bool:
    """Return whether a loader looks for this side file, whatever the configs say. `name` is relative to the model."""
    if is_usual_model_file(name) or _SENTENCE_SETTINGS.fullmatch(name) or _OTHER_LOADED.fullmatch(name):
        return True
    folder, _, leaf = name.partition("/")
    is_part = _PART_FOLDER.fullmatch(folder) or _SENTENCE_LAYER.fullmatch(folder)
    return bool(is_part) and _is_file_of_part(leaf)


def _is_file_of_part(leaf: str) -> bool:
    return is_usual_model_file(leaf) or bool(_FILE_OF_PART.fullmatch(leaf))


def open_side_files(folder: Subfolder) -> dict[str, InputFile]:
    """Open all that a loader reads from a model's folder, apart from the model's own weights."""
    names = list(folder.files)
    for subfolder in filter(_PART_FOLDER.fullmatch, folder.folders):
        names += [f"{subfolder}/{name}" for name in (folder / subfolder).files]
    files = {name: folder.open(name) for name in names if is_loaded_by_name(name) and not _needs_naming(name)}
    files |= open_sentence_layers(folder)
    return files | _files_named_in(files, folder)


def open_saved_settings(folder: Subfolder) -> dict[str, InputFile]:
    """Open the tokenizer, chat template, processor and generation settings that were saved in a checkpoint."""
    templates = [f"additional_chat_templates/{name}" for name in (folder / "additional_chat_templates").files]
    names = [name for name in [*folder.files, *templates] if is_usual_model_file(name) and name != "config.json"]
    files = {name: folder.open(name) for name in names if not _needs_naming(name)}
    if not any(map(_needs_naming, names)):
        return files
    settings = {name: file for name, file in files.items() if name == "tokenizer_config.json"}
    return files | _files_named_in(settings, folder)


def _needs_naming(name: str) -> bool:
    """A tokenizer's code is loaded only if its config names it."""
    return name.startswith("tokenization_") and name.endswith(".py")


def open_sentence_layers(folder: Subfolder) -> dict[str, InputFile]:
    """Open the settings of a sentence-transformers model, and the layers that follow its transformer."""
    files = {name: folder.open(name) for name in folder.files if _SENTENCE_SETTINGS.fullmatch(name)}
    listed = _quoted_in(_text_of(files[MODULES])) if MODULES in files else set()
    for layer in folder.folders:
        if _SENTENCE_LAYER.fullmatch(layer) or (layer in listed and is_sentence_layer_file(f"{layer}/")):
            inside = folder / layer
            files |= {f"{layer}/{name}": inside.open(name) for name in inside.files if _is_file_of_part(name)}
    return files


def _text_of(file: InputFile) -> str:
    """Names are searched for in ASCII, so the zero bytes of a file that was saved as UTF-16 are dropped."""
    return file.read(0, min(file.size, CONFIG_LIMIT)).replace(b"\0", b"").decode(errors="replace")


def _quoted_in(text: str) -> set[str]:
    return set(_QUOTED.findall(text))


def _can_name_files(name: str) -> bool:
    is_config = name in ("config.json", "tokenizer_config.json", MODULES) or bool(PROCESSOR.fullmatch(name))
    return is_config or name.endswith(".py")


def _files_named_in(files: Mapping[str, InputFile], folder: Subfolder) -> dict[str, InputFile]:
    """Open the files that the configs among `files` name, then those that the named code names, and so on."""
    found: dict[str, InputFile] = {}
    unread = [name for name in files if _can_name_files(name)]
    while unread:
        source = unread.pop()
        text = _text_of(files.get(source) or found[source])
        names = _names_in_code(text, source) if source.endswith(".py") else _names_in_config(text)
        for name in _existing(names, folder):
            if name not in files and name not in found and _may_travel(name):
                found[name] = folder.open(name)
                if name.endswith(".py"):
                    unread.append(name)
    return found


def _names_in_config(text: str) -> set[str]:
    names = set()
    for word in _quoted_in(text):
        names.add(word.removeprefix("./"))
        named_class = _NAMED_CLASS.fullmatch(word)
        if named_class:
            names.add(f"{named_class[1]}.py")
    return names


def _names_in_code(text: str, source: str) -> set[str]:
    """Return the files that a module may open or import. A path may be put together from two strings."""
    words = _quoted_in(text)
    names = {word.removeprefix("./") for word in words}
    names |= {re.sub(r"^(\{[^}]*\})?/", "", word) for word in words}  # as in f"{folder}/mel_filters.npz"
    leaves = [name for name in names if "." in name and "/" not in name]
    folders = [name for name in names if re.fullmatch(r"[\w-]+", name)]
    for line in text.splitlines():
        if "join(" in line or " / " in line:
            on_line = _quoted_in(line)
            names |= {f"{top}/{leaf}" for top in on_line.intersection(folders) for leaf in on_line.intersection(leaves)}
    package = source[: source.rfind("/") + 1]
    for module, imported in _IMPORT.findall(text):
        if module.startswith("."):
            stem = package + module.lstrip(".").replace(".", "/")
            inside = [f"{stem}/{word}".lstrip("/").replace("//", "/") for word in re.findall(r"\w+", imported)]
            names |= {f"{path}.py" for path in (stem, f"{stem}/__init__", *inside)}
    return names


def _existing(names: Iterable[str], folder: Subfolder) -> Iterator[str]:
    """Yield those of the relative paths that are files below `folder`."""
    subfolders = set(folder.folders)
    for name in sorted(names):
        holder, _, leaf = name.rpartition("/")
        if not holder:
            if leaf in folder.files:
                yield name
        elif holder.partition("/")[0] in subfolders and "/." not in name and leaf in (folder / holder).files:
            yield name


def _may_travel(name: str) -> bool:
    """A bare word such as "token" is in any program, so only a name with a suffix counts."""
    leaf = name.rpartition("/")[2]
    if "." not in leaf or name.startswith(".") or is_card_or_licence(name) or _NEVER_NAMED.fullmatch(leaf):
        return False
    return not is_copy_or_state(leaf)


def is_copy_or_state(name: str) -> bool:
    """Return whether a file is plainly a second copy of the weights, an adapter, or a trainer's state."""
    return holds_weights(name) and bool(_COPIES_AND_STATE.fullmatch(name))


def read_cards(folder: Subfolder) -> dict[str, bytes]:
    """Read the model card and the licence. One that cannot be read is left out, since the model is whole without it."""
    cards = {}
    for name in filter(is_card_or_licence, folder.files):
        with suppress(OSError):
            file = folder.open(name)
            cards[name] = file.read(0, file.size)
    return cards


def unused_weights(folder: Subfolder, used: Collection[str]) -> list[str]:
    """List the files of weights that stay behind, and that are not plainly a copy of the model or training state."""
    unused = [name for name in folder.files if name not in used and not name.startswith(".")]
    return [name for name in unused if holds_weights(name) and not is_copy_or_state(name)]


def left_behind(folder: Subfolder, used: Collection[str]) -> list[Finding]:
    """Return a note that names the logs, data and other files of a model's folder which are not copied."""
    unused = [name for name in folder.files if name not in used and not name.startswith(".") and name != MANIFEST]
    names = [name for name in unused if not holds_weights(name) and not is_card_or_licence(name)]
    if not names:
        return []
    return [finding("left-behind", f"no loader reads these files of {folder.label}, so they stay: {listed(names)}")]


def listed(names: list[str]) -> str:
    """Join names for a message, with a count in place of all but the first few."""
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
