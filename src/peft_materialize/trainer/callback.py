"""When the record is made, and where it goes."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import transformers

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.disk import replace_file
from peft_materialize.formats.quantization.settings import find_settings
from peft_materialize.merge.inputs.adapters.record import PENDING, RECORD, Sample, TrainerRecord

from .live_model import LiveModel
from .outputs import run_prompts, tokenize_prompts
from .safety import why_unsafe_to_run
from .weights import Weights, sample_weights, save_unsaved

_log = logging.getLogger("peft_materialize")


class RecordCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Writes materialize_record.json into each checkpoint, and any trained weights that PEFT does not save.

    The record has the live model's config and fingerprints of its frozen weights. Where one rank can safely run the
    model, it also has the model's output on `prompts`, or on a few of our own.

    The callback changes nothing in training. If it fails, it logs a warning, and training goes on.
    """

    def __init__(self, prompts: Sequence[str] | None = None) -> None:
        if prompts is not None and (isinstance(prompts, str) or not all(isinstance(text, str) for text in prompts)):
            raise MaterializeError("prompts is not a list of texts", 'write prompts=["a prompt", "another"]')
        self._prompts = list(prompts or ())
        self._at_start: Weights | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        self._at_start = None
        _write_pending_marker(args, state)
        with _warning_on_failure("the weights at the start of training were not noted"):
            model = LiveModel(trainer["model"], trainer.get("processing_class"))
            self._at_start = sample_weights(model, args, at_start=None, with_unsaved=False)
            reason = why_unsafe_to_run(model, args)
            if reason and args.should_save:
                _log.warning(f"{RECORD} will hold no logits: the model is not run for it, as {reason}")

    def on_save(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        with _warning_on_failure(f"checkpoint-{state.global_step} gets no {RECORD}"):
            model = LiveModel(trainer["model"], trainer.get("processing_class"))
            weights = sample_weights(model, args, self._at_start, with_unsaved=True)
            if args.should_save:
                self._write_record(model, weights, args, _checkpoint_folder(args, state))
        _write_pending_marker(args, state)

    def on_train_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        with _warning_on_failure(f"{PENDING} was not removed"):
            if args.should_save:
                Path(args.output_dir, PENDING).unlink(missing_ok=True)

    def _write_record(self, model: LiveModel, weights: Weights, args: Any, checkpoint: Path) -> None:
        with _warning_on_failure("the trained weights that PEFT leaves out were not saved"):
            save_unsaved(weights.unsaved, checkpoint)
        prompts = tokenize_prompts(model, self._prompts)
        samples = [Sample(prompt.text, prompt.tokens, ids=[], on=[], off=[]) for prompt in prompts]
        with _warning_on_failure(f"the {RECORD} of {checkpoint.name} gets no logits"):
            if why_unsafe_to_run(model, args) is None:
                samples = run_prompts(model, prompts)
        config = json.loads(model.inner.config.to_json_string(use_diff=False))
        quantization = find_settings(config, {})
        precision = model.precision(quantization or {}, args)
        record = TrainerRecord(config, quantization, precision, samples, model.class_name, weights.fingerprints)
        replace_file(checkpoint / RECORD, msgspec.json.encode(record))


@contextmanager
def _warning_on_failure(outcome: str) -> Iterator[None]:
    """Log an error of the block, and go on. A run that takes days must not end over its record."""
    try:
        yield
    except Exception as error:
        _log.warning(f"{outcome}: {type(error).__name__}: {error}")


def _write_pending_marker(args: Any, state: Any) -> None:
    """Tell `sweep --watch` to wait for the record of any checkpoint after this step."""
    with _warning_on_failure(f"{PENDING} was not written"):
        if args.should_save and not state.is_hyper_param_search:
            Path(args.output_dir).mkdir(parents=True, exist_ok=True)
            replace_file(Path(args.output_dir, PENDING), str(state.global_step).encode())


def _checkpoint_folder(args: Any, state: Any) -> Path:
    """Return the folder that the trainer has just saved."""
    name = f"checkpoint-{state.global_step}"
    if not state.is_hyper_param_search:
        return Path(args.output_dir, name)
    # A search gives each trial a folder that callbacks are not told. It is the last to have got this trial's state.
    trial_params = json.loads(json.dumps(state.trial_params))
    states = Path(args.output_dir).glob(f"*/{name}/trainer_state.json")
    of_trial = [path for path in states if json.loads(path.read_text())["trial_params"] == trial_params]
    return max(of_trial, key=lambda path: path.stat().st_mtime_ns).parent
