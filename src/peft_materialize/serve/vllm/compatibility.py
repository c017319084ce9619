"""What vLLM fixes when it starts, before any weights are loaded. A merge that changes it needs a start of its own."""

import functools
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers

from peft_materialize.common.errors import library_errors
from peft_materialize.common.files.digests import InputFile, LocalFile, digest_of, sha256_of
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import LocalFolder
from peft_materialize.common.locations.side_files import (
    GENERATION_CONFIG,
    is_tokenizer_file,
    is_usual_model_file,
    side_object,
)
from peft_materialize.formats.architecture.introspect import model_class
from peft_materialize.formats.architecture.quiet import quiet_transformers
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.base import CONFIG, open_base
from peft_materialize.merge.planning.run_config import SILENT
from peft_materialize.serve.refusals import RestartNeeded

from .audit import ServingFacts
from .side_folder import files_for_vllm, untied_if_apart, write_side_files

Files = Mapping[str, InputFile | bytes]
Traits = dict[str, Any]

_SAMPLING = (
    "repetition_penalty", "presence_penalty", "frequency_penalty", "temperature", "top_k", "top_p", "min_p",
    "max_new_tokens",
)  # fmt: skip
# Of the fields that a merge does not compare with the run's, vLLM builds its model from these.
_BUILDS_THE_MODEL = re.compile(r"architectures|quantization_config")
_TOKEN_ID = re.compile(r"(pad|bos|eos)_token_id")  # vLLM does not pad, and the end tokens are compared apart
_SHAPE = re.compile(r"\w+_size|num_\w+|head_dim|id2label|label2id")
_SAMPLE = " Two  words,\n12345 Élan's \t x_y(3.14) 日本語"


class StartedModel:
    """The config, tokenizer, processor and generation settings that a vLLM has started with.

    A merge's are compared with them by meaning, since a trainer saves an unchanged one in other bytes.
    """

    def __init__(self, model_config: Any, lenient: bool = False) -> None:
        """`lenient` is for a caller who passes sampling settings itself. Other defaults are then only a doubt."""
        self._served = model_config
        self._lenient = lenient
        self._accepted: set[str] = set()  # digests of the tokenizers and processors that have passed
        self.facts = ServingFacts(
            dtype=str(model_config.dtype).removeprefix("torch."),
            needs_tokenizer=not model_config.skip_tokenizer_init and model_config.tokenizer == model_config.model,
        )

    def check(self, plan: Plan, label: str) -> list[Finding]:
        """Raise `RestartNeeded` if the merge changes any of them. Return the findings that are only doubts."""
        files = files_for_vllm(plan)
        files = {name: file for name, file in files.items() if is_usual_model_file(name) or name.endswith(".py")}
        with (
            quiet_transformers(),
            library_errors("cannot compare the merge with what vLLM serves", "restart vLLM on it"),
        ):
            self._refuse_mistrals_own_model()
            change = next(self._changes(files), None)
            defaults = list(self._sampling_changes(files))
        if change or (defaults and not self._lenient):
            raise RestartNeeded(f"{label} changes {change or defaults[0]}")
        return [finding("sampling-defaults-kept", f"{label} changes {default}") for default in defaults]

    def warm_up(self) -> None:
        """Load now what the first comparison would."""
        with quiet_transformers():
            self._completed(self._started_config)
            self._tokenizers_end()

    def _refuse_mistrals_own_model(self) -> None:
        """Raise if vLLM has built its model from params.json, the second config that a repo of Mistral's has.

        That may be another class, such as Pixtral, which silently skips some of transformers' tensor names.
        """
        from vllm.transformers_utils.repo_utils import is_mistral_model_repo

        served = self._served
        if served.config_format == "hf" or served.architectures == self._started_config.get("architectures"):
            return
        if served.config_format == "mistral" or is_mistral_model_repo(served.model, served.revision):
            raise RestartNeeded(
                f"vLLM built {served.architectures[0]} from Mistral's params.json, and the merge is for config.json",
                'start vLLM with --config-format hf (config_format="hf"), or use materialize serve',
            )

    def _changes(self, files: Files) -> Iterator[str]:
        """Describe each difference that needs a restart, the cheapest to find first."""
        served = self._served
        if not _same_bytes(files[CONFIG], self._config):
            yield from self._config_changes(side_object(files, CONFIG))
        if served.generation_config in ("auto", "vllm") and served.runner_type == "generate":
            yield from self._end_token_changes(files)
        if not served.skip_tokenizer_init and any(map(is_tokenizer_file, files)):
            for trait in self._loaded_changes(files, is_tokenizer_file, served.tokenizer, _tokenizer_traits):
                yield f"the tokenizer: its {trait}"
        if served.multimodal_config and not served.multimodal_config.language_model_only:
            for trait in self._loaded_changes(files, _is_processor_file, served.model, _processor_traits):
                yield f"the processor: its {trait}"

    @functools.cached_property
    def _folder(self) -> Path:
        served = self._served
        found = transformers.utils.cached_file(served.hf_config_path or served.model, CONFIG, revision=served.revision)
        return Path(found).parent

    @functools.cached_property
    def _config(self) -> InputFile | bytes:
        """The config.json that vLLM read, untied if vLLM has untied the head."""
        config = LocalFile(self._folder / CONFIG)
        if not getattr(self._served, "word_embeddings_untied_by_checkpoint", False):
            return config.read(0, config.size)
        return untied_if_apart(config, open_base(LocalFolder(self._folder)).tensors)

    @property
    def _started_config(self) -> dict[str, Any]:
        return side_object({CONFIG: self._config}, CONFIG)

    def _completed(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the config with transformers' defaults and today's names. Any version may have written the file."""
        own_code = self._folder if self._served.trust_remote_code and "auto_map" in config else None
        found = model_class(config, None, own_code)
        return dict(found[1].to_dict()) if found else config

    def _config_changes(self, config: dict[str, Any]) -> Iterator[str]:
        old = dict(_flattened(self._completed(self._started_config)))
        new = dict(_flattened(self._completed(config)))
        overrides = self._served.hf_overrides
        overridden = dict(_flattened(overrides)) if isinstance(overrides, dict) else {}
        for name in old | new:
            if new.get(name) in (old.get(name), overridden.get(name, old.get(name))):
                continue
            field = name.rpartition(".")[2]
            if name.startswith("quantization"):
                yield "the quantization: vLLM expects other tensors than the merge has"
            elif field == "architectures":
                yield f"a shape: it has a head of its own ({new.get(name)}, and vLLM serves {old.get(name)})"
            else:
                yield f"{_what_field_sets(field)}: {name} is {old.get(name)} in vLLM and would be {new.get(name)}"

    @functools.cached_property
    def _generation(self) -> dict[str, Any]:
        settings: dict[str, Any] = self._served.try_get_generation_config()
        return settings

    def _generation_of(self, files: Files) -> dict[str, Any]:
        if GENERATION_CONFIG in files:
            return side_object(files, GENERATION_CONFIG)
        config = self._completed(side_object(files, CONFIG))  # vLLM then takes them from there, or from its defaults
        return (config.get("text_config") or {}) | {key: value for key, value in config.items() if value is not None}

    def _end_token_changes(self, files: Files) -> Iterator[str]:
        before = _end_tokens(self._generation)
        ends = _end_tokens(self._generation_of(files))
        # vLLM always stops at the tokenizer's own end token, which Trainer adds to the list.
        if ends != before and ends ^ before != {self._tokenizers_end()}:
            yield f"the end tokens: they are {sorted(before)} in vLLM and would be {sorted(ends)}"

    def _sampling_changes(self, files: Files) -> Iterator[str]:
        served = self._served
        if served.generation_config != "auto" or served.runner_type != "generate":
            return
        old = self._generation
        new = self._generation_of(files)
        for name in _SAMPLING:
            if old.get(name) != new.get(name) and name not in served.override_generation_config:
                yield f"a default of sampling: {name} is {old.get(name)} in vLLM and would be {new.get(name)}"

    def _tokenizers_end(self) -> int | None:
        if self._served.skip_tokenizer_init:
            return None
        end: int | None = self._started_traits(self._served.tokenizer, _tokenizer_traits)["end token"]
        return end

    @functools.cache  # noqa: B019 (there is one for each engine)
    def _started_traits(self, source: str, traits: Callable[..., Traits]) -> Traits:
        served = self._served
        revision = served.tokenizer_revision if source == served.tokenizer else served.revision
        return traits(source, revision=revision, trust_remote_code=served.trust_remote_code)

    def _loaded_changes(
        self, files: Files, is_part: Callable[[str], bool], source: str, traits: Callable[..., Traits]
    ) -> list[str]:
        """Load the merge's tokenizer or processor, and return those of its `traits` that differ from the served one's.

        Loading takes seconds, so it is left out for the very files that vLLM read, and for any that passed before.
        """
        own = {name: file for name, file in files.items() if is_part(name)}
        seen = digest_of([traits.__name__, {name: sha256_of(file) for name, file in own.items()}])
        if seen in self._accepted or _holds_exactly(Path(source), own, is_part):
            return []
        with tempfile.TemporaryDirectory() as folder:
            write_side_files(files, Path(folder))
            new = traits(folder, trust_remote_code=self._served.trust_remote_code)
        old = self._started_traits(source, traits)
        changed = [name for name in old | new if old.get(name) != new.get(name)]
        if not changed:
            self._accepted.add(seen)
        return changed


def _what_field_sets(field: str) -> str:
    if field == "tie_word_embeddings":
        return "the tying of the embeddings"
    return "a shape" if _SHAPE.fullmatch(field) else "the config"


def _is_inert(field: str) -> bool:
    """Return whether a config's field changes nothing that vLLM computes. Any other difference counts."""
    return bool(_TOKEN_ID.fullmatch(field) or (SILENT.fullmatch(field) and not _BUILDS_THE_MODEL.fullmatch(field)))


def _flattened(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the fields that matter to vLLM, under names such as `text_config.hidden_size`."""
    for name, value in config.items():
        if _is_inert(str(name)):
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", list(value) if isinstance(value, tuple) else value


def _end_tokens(settings: dict[str, Any]) -> set[int]:
    stated = settings.get("eos_token_id")
    if stated is None:
        return set()
    return set(stated) if isinstance(stated, list) else {stated}


def _content(file: InputFile | bytes) -> bytes:
    return file if isinstance(file, bytes) else file.read(0, file.size)


def _same_bytes(first: InputFile | bytes, second: InputFile | bytes) -> bool:
    return _content(first) == _content(second)


def _holds_exactly(folder: Path, files: Files, is_part: Callable[[str], bool]) -> bool:
    """Return whether those of the folder's files that `is_part` selects are these very files."""
    location = LocalFolder(folder)
    names = set(filter(is_part, location.names() + location.names("additional_chat_templates")))
    return names == set(files) and all(_same_bytes(location.open(name), files[name]) for name in names)


def _is_processor_file(name: str) -> bool:
    return name.endswith("processor_config.json") or name.startswith("chat_template.")


def _tokenizer_traits(source: str, **access: Any) -> Traits:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **access)
    return {
        "vocabulary": tokenizer.get_vocab(),
        "chat template": tokenizer.chat_template,
        "special tokens": (tokenizer.bos_token, tokenizer.eos_token),
        "end token": tokenizer.eos_token_id,
        "splitting": tokenizer(_SAMPLE).input_ids,
    }


def _processor_traits(source: str, **access: Any) -> Traits:
    processor = transformers.AutoProcessor.from_pretrained(source, **access)
    return {"chat template": getattr(processor, "chat_template", None)} | dict(_flattened(processor.to_dict()))
