"""Plans the side files of a merge of adapters: its config, tokenizer, chat template and other settings."""

import math

from peft_materialize.common.findings import Finding
from peft_materialize.common.locations.side_files import loadable
from peft_materialize.formats.architecture import configs
from peft_materialize.formats.architecture.configs import Config
from peft_materialize.merge.compute.engines.output_model import OutputModel
from peft_materialize.merge.inputs.model_files import is_sentence_layer_file
from peft_materialize.merge.inputs.overlay import Files, overlay
from peft_materialize.merge.inputs.tokenizer import with_added_tokens, without_training_limits

from .further_layers import scaled_layers
from .model_input.images import with_image_limits
from .model_input.prompt import with_prompt
from .run_settings import is_classifier, padding_of_tokenizer
from .spec import AdapterSpec, InputSettings


def plan_side_files(spec: AdapterSpec) -> tuple[Files, list[Finding]]:
    """Return the output's side files, still with the base's config.json, and the findings about them."""
    files: Files = dict(spec.base.side_files)
    for adapter in spec.adapters:
        files = overlay(files, adapter.side_files)
    saved_layers = [adapter.layers for adapter in spec.adapters if adapter.layers]
    if saved_layers:  # they replace the base's as a set, since a leftover layer would not fit them
        files = {name: file for name, file in files.items() if not is_sentence_layer_file(name)}
        files |= saved_layers[-1]
        files |= scaled_layers(spec.base, spec.adapters, spec.options)
    if spec.run.added_tokens:
        files = with_added_tokens(files, spec.run.added_tokens, spec.how.trust_remote_code)
    files |= without_training_limits(files, spec.base.side_files)
    files = {name: loadable(name, file) for name, file in files.items()}
    return with_input_settings(files, spec.run.input)


def with_input_settings(files: Files, run: InputSettings) -> tuple[Files, list[Finding]]:
    """Return side files that treat text and images as the run did, and a finding for what they cannot."""
    files, of_prompt = with_prompt(files, run)
    files, of_images = with_image_limits(files, run.image_limits)
    return files, [*of_prompt, *of_images]


def starting_config(spec: AdapterSpec, with_unproven: bool) -> Config:
    """Return the base's config with the run's settings. Token ids wait until the vocabulary has its new size."""
    config = configs.with_changes(spec.base.config, spec.run.settings if with_unproven else {})
    return configs.with_changes(config, configs.without_token_ids(spec.run.config))


def final_config(spec: AdapterSpec, output: OutputModel, config: Config) -> Config:
    """Return the output's config, from the one that the last adapter was bound to."""
    layout = output.layout
    labels = config.get("id2label")
    config = configs.with_changes(config, spec.run.config)
    if labels:  # the head's size decides how many there are
        config = configs.with_labels(config, len(labels))
    if is_classifier(layout.architecture or "") and not spec.run.states_padding:
        config = configs.with_changes(config, padding_of_tokenizer(config, spec.base, spec.adapters))
    rows = layout.shapes.get(f"{layout.input_embedding}.weight", (math.inf,))[0]
    pad = configs.text_settings(config).get("pad_token_id")
    pad_of_base = configs.text_settings(spec.base.config).get("pad_token_id")
    if pad != pad_of_base and isinstance(pad, int) and pad >= rows:  # no model could be built with it
        config = configs.with_changes(config, configs.for_text_model(config, {"pad_token_id": pad_of_base}))
        if is_classifier(layout.architecture or ""):
            config = configs.with_changes(config, padding_of_tokenizer(config, spec.base, []))
    if output.untied_by_config:
        config = configs.untied(config)
    if spec.options.dtype != "auto":
        states_dtype = config.get("dtype") or config.get("torch_dtype")
        is_recast = any(tensor.dtype != tensor.source.dtype for tensor in output.tensors.values())
        if states_dtype or is_recast:
            config = configs.with_dtype(config, spec.options.dtype)
    return config
