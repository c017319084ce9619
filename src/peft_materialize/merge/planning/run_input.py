"""Joins what the runs' arguments say about the model's input: its prompt and its images."""

import dataclasses
from collections.abc import Mapping, Sequence

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import PROCESSOR
from peft_materialize.merge.inputs.tokenizer import SideFiles, chat_template, has_template, has_vocabulary
from peft_materialize.merge.inputs.trainers.trainer import Prompt, RunFacts

from .spec import InputSettings

Stage = tuple[RunFacts, SideFiles]  # a run, and the side files of its checkpoint


def read_input_settings(
    stages: Sequence[Stage], base: SideFiles, given: Mapping[str, InputFile] | None
) -> tuple[InputSettings, list[Finding]]:
    """Return the settings that the planner is to apply. `given` has the files of --tokenizer."""
    run, own_files = _last_with_own_input(stages)
    settings = _stated_by(run)
    if any(map(PROCESSOR.fullmatch, given or ())):
        settings = dataclasses.replace(settings, image_limits=None)
    has_own_template = has_template(own_files) and chat_template(own_files) != chat_template(base)
    if given is not None or has_own_template:  # that template stands for the one in the trainer's code
        system_prompt = settings.system_prompt or None
        return dataclasses.replace(settings, system_prompt=system_prompt, response_prefix=None, is_chatml=False), []
    prompt = run.prompt
    if prompt and prompt.not_served:
        return settings, [finding("prompt-differs", f"{prompt.label} names {prompt.not_served}. The output lacks it")]
    all_files = [base, *(files for _, files in stages)]
    if prompt and prompt.is_chat and not prompt.system and not any(map(has_template, all_files)):
        message = f"{prompt.label} names a chat template of the trainer's own, and the output has none"
        return dataclasses.replace(settings, is_chatml=False), [finding("no-chat-template", message)]
    return settings, []


def _stated_by(run: RunFacts) -> InputSettings:
    prompt = run.prompt or Prompt("")
    return InputSettings(
        prompt.system, run.template_defaults, prompt.response_prefix, prompt.is_chatml, run.image_limits
    )


def _last_with_own_input(stages: Sequence[Stage]) -> Stage:
    """A later stage that saved its own tokenizer has replaced the earlier ones' settings too."""
    for run, files in reversed(stages):
        if run.prompt or run.template_defaults or run.image_limits or has_vocabulary(files):
            return run, files
    return stages[-1]
