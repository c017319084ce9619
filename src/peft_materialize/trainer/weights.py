"""The weights under the adapter: a fingerprint of each, and the values of those that were trained all the same."""

import dataclasses
import math
import random
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.publish import new_file
from peft_materialize.merge.inputs.adapters.keys import normal_key, parameter_name
from peft_materialize.merge.inputs.adapters.record import UNSAVED_WEIGHTS, Fingerprint

from .live_model import LiveModel
from .ranks import collect_from_ranks
from .shards import LocalWeight, Shard, is_sharded, join_shards, local_weights

_RUNS = 4
_RUN_LENGTH = 32


@dataclass
class Weights:
    """What the rank that saves knows of the base's weights at one moment."""

    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    unsaved: dict[str, torch.Tensor] = field(default_factory=dict)  # trained, though they are not the adapter's


class _LocalSample(NamedTuple):
    """What one rank holds of one weight's fingerprint. The arrays are numpy's, which pickle much faster."""

    shape: tuple[int, ...]
    starts: list[int]
    is_held: Any  # for each value of the fingerprint
    values: Any  # those that are held, in fp32
    requires_grad: bool | None
    shard: Shard | None  # a copy on the CPU, if the whole weight may have to be saved


def sample_weights(model: LiveModel, args: Any, at_start: Weights | None, with_unsaved: bool) -> Weights:
    """Take the fingerprints, and compare them with those from `at_start`. Every rank must call this.

    Only the ranks that save get a result. It is empty for a full fine-tune, which saves every weight.
    """
    if not model.adapter_names:
        return Weights()

    def sample_own_shards() -> dict[str, _LocalSample]:
        return _sample_own_shards(model, args.should_save, at_start, with_unsaved)

    if is_sharded(model.outer):
        messages = collect_from_ranks(sample_own_shards, args)
    elif args.should_save:
        messages = [sample_own_shards()]
    else:
        messages = []
    samples_by_name = defaultdict(list)
    for message in messages:
        for name, sample in message.items():
            samples_by_name[name].append(sample)

    weights = Weights()
    for name, samples in samples_by_name.items():
        fingerprint = _join_samples(samples)
        if fingerprint is None:
            continue
        fingerprint.at_start = _values_at_start(name, fingerprint, at_start)
        requires_grad = samples[0].requires_grad
        # A buffer, such as a batch norm's mean, is trained without a gradient.
        fingerprint.is_trained = bool(fingerprint.at_start) if requires_grad is None else requires_grad
        weights.fingerprints[name] = fingerprint
        shards = [sample.shard for sample in samples if sample.shard is not None]
        whole = join_shards(samples[0].shape, shards) if shards else None
        if whole is not None:
            weights.unsaved[name] = whole
    return weights


def _sample_own_shards(
    model: LiveModel, is_saving_rank: bool, at_start: Weights | None, with_unsaved: bool
) -> dict[str, _LocalSample]:
    samples = {}
    for weight in local_weights(model.outer, model.inner, model.adapter_names):
        if not math.prod(weight.shape) or not (weight.is_sharded or is_saving_rank):
            continue
        name = parameter_name(normal_key(weight.key))
        sample = _sample_shard(name, weight, model)
        if with_unsaved and _is_trained(name, sample, at_start):
            copy = dataclasses.replace(weight.shard, values=weight.shard.values.to("cpu", copy=True))
            sample = sample._replace(shard=copy)
        samples[name] = sample
    return samples


def _sample_shard(name: str, weight: LocalWeight, model: LiveModel) -> _LocalSample:
    """Read a run in each quarter of the rows, and in the row of each added token, which a script may have set."""
    columns = weight.shape[-1] if weight.shape else 1
    row_count = math.prod(weight.shape) // columns
    length = min(_RUN_LENGTH, columns)
    draws = random.Random(digest_of(name))  # the same on every rank, and at every save
    rows = [int((quarter + draws.random()) * row_count / _RUNS) for quarter in range(_RUNS)]
    if row_count == model.vocabulary_size:
        rows += model.added_tokens
    starts = sorted({row * columns + draws.randint(0, columns - length) for row in rows})
    positions = torch.tensor([start + offset for start in starts for offset in range(length)], device="cpu")
    is_held, values = weight.shard.sample(positions)
    return _LocalSample(weight.shape, starts, is_held.numpy(), values.float().cpu().numpy(), weight.requires_grad, None)


def _is_trained(name: str, sample: _LocalSample, at_start: Weights | None) -> bool:
    """Return whether a parameter has a gradient, or a buffer that this rank holds has changed in training."""
    if sample.requires_grad is not None:
        return sample.requires_grad
    fingerprint = _join_samples([sample])
    return fingerprint is not None and bool(_values_at_start(name, fingerprint, at_start))


def _join_samples(samples: list[_LocalSample]) -> Fingerprint | None:
    """Put the ranks' values together. If no rank had some of them in memory, a frozen weight gets no fingerprint.

    A trained one then gets infinities. It cannot be saved either, and a merge must not take the base's values for it.
    """
    values = numpy.full(len(samples[0].is_held), numpy.inf, "<f4")
    is_known = numpy.zeros(len(values), bool)
    for sample in samples:
        values[sample.is_held] = sample.values
        is_known |= sample.is_held
    if not is_known.all() and not samples[0].requires_grad:
        return None
    return Fingerprint(list(samples[0].shape), samples[0].starts, values.tobytes())


def _values_at_start(name: str, now: Fingerprint, at_start: Weights | None) -> bytes:
    """Return the fingerprint's values from the start of training if they have changed since, and otherwise nothing."""
    then = at_start.fingerprints.get(name) if at_start else None
    if then is None or then.starts != now.starts or then.values == now.values:
        return b""
    return then.values


def save_unsaved(tensors: dict[str, torch.Tensor], checkpoint: Path) -> None:
    """Write the trained weights that PEFT has not saved. On request it does save some, such as biases."""
    saved = set()
    for file in checkpoint.glob("**/adapter_model.safetensors"):
        keys = safe_open(file, "pt").keys()
        saved |= {parameter_name(normal_key(key)) for key in keys}
    unsaved = {name: tensor for name, tensor in tensors.items() if name not in saved}
    if unsaved:
        with new_file(checkpoint / UNSAVED_WEIGHTS, lambda path: True, "remove it") as staged:
            save_file(unsaved, staged, {"format": "pt"})
