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
from peft_materialize.merge.inputs.adapters.record import PENDING, RECORD, TrainerRecord

from .live_model import LiveModel
from .outputs import samples_of
from .ranks import in_step, is_sharded
from .weights import Weights, look_at_weights, save_unsaved


class RecordCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Writes materialize_record.json into each checkpoint, and any trained weights that PEFT does not save.

    The record has the live model's config, fingerprints of its frozen weights, and its output on a few prompts.
    The callback changes nothing in training. If it fails, it logs a warning, and training goes on.
    """

    def __init__(self, prompts: Sequence[str] | None = None) -> None:
        if prompts is not None and (isinstance(prompts, str) or not all(isinstance(text, str) for text in prompts)):
            raise MaterializeError("prompts is not a list of texts", 'write prompts=["a prompt", "another"]')
        self._prompts = list(prompts or ())
        self._at_start: Weights | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        self._at_start = None
        _leave_word(args, state)
        with _harmless("the weights at the start of training were not noted"):
            if args.should_save or is_sharded(trainer["model"]):
                with in_step(trainer["model"], args.device) as keep_step:
                    model = LiveModel(trainer["model"], trainer.get("processing_class"))
                    self._at_start = look_at_weights(model, None, keep_step, keep_unsaved=False)

    def on_save(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        """Sharded weights need every process to run the model. Otherwise the one that saves does it alone."""
        with _harmless(f"checkpoint-{state.global_step} gets no {RECORD}"):
            if args.should_save or is_sharded(trainer["model"]):
                self._record(trainer["model"], trainer.get("processing_class"), args, state)
        _leave_word(args, state)

    def on_train_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        with _harmless(f"{PENDING} was not removed"):
            if args.should_save:
                Path(args.output_dir, PENDING).unlink(missing_ok=True)

    def _record(self, outer: Any, processor: Any, args: Any, state: Any) -> None:
        with in_step(outer, args.device) as keep_step:
            model = LiveModel(outer, processor)
            weights = look_at_weights(model, self._at_start, keep_step, keep_unsaved=args.should_save)
        if args.should_save:  # first, so that a forward pass that fails costs no trained weight
            with _harmless("the trained weights that PEFT leaves out were not saved"):
                save_unsaved(weights.unsaved, _checkpoint_folder(args, state))
        with in_step(outer, args.device):
            samples = samples_of(model, self._prompts)
        if args.should_save:
            config = json.loads(model.inner.config.to_json_string(use_diff=False))
            quantization = find_settings(config, {})
            precision = model.precision(quantization or {}, args)
            record = TrainerRecord(config, quantization, precision, samples, model.class_name, weights.fingerprints)
            replace_file(_checkpoint_folder(args, state) / RECORD, msgspec.json.encode(record))


@contextmanager
def _harmless(outcome: str) -> Iterator[None]:
    """A run that takes days must not end over its record."""
    try:
        yield
    except Exception as error:
        logging.getLogger("peft_materialize").warning(f"{outcome}: {type(error).__name__}: {error}")


def _leave_word(args: Any, state: Any) -> None:
    """Tells `sweep --watch` to wait for the record of any later checkpoint."""
    with _harmless(f"{PENDING} was not written"):
        if args.should_save and not state.is_hyper_param_search:
            Path(args.output_dir).mkdir(parents=True, exist_ok=True)
            replace_file(Path(args.output_dir, PENDING), str(state.global_step).encode())


def _checkpoint_folder(args: Any, state: Any) -> Path:
    """A search gives each trial a folder that callbacks are not told. It is the one that has just got this state."""
    name = f"checkpoint-{state.global_step}"
    if not state.is_hyper_param_search:
        return Path(args.output_dir, name)
    saved = Path(args.output_dir).glob(f"*/{name}/trainer_state.json")
    trial = json.loads(json.dumps(state.trial_params))
    ours = [path for path in saved if json.loads(path.read_text())["trial_params"] == trial]
    return max(ours, key=lambda path: path.stat().st_mtime_ns).parent
