"""Merging a LoRA into one type of model, and comparing the output with the live model."""

import inspect
import re
import traceback
from pathlib import Path

import peft
import torch
import transformers as tf
from tiny import Unbuildable, tiny_model
from transformers.models.auto import modeling_auto

from peft_materialize import MaterializeError, materialize

TOLERANCE = 0.01
RIGHT, REFUSED, CRASHED, WRONG, UNBUILT = "right", "refused", "traceback", "SILENTLY WRONG", "not buildable"
# A type in several mappings is built as the first, which is the largest.
AUTOS = {
    tf.AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    tf.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    tf.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}


def inputs_for(model):
    """Inputs to try, simplest first."""
    ids = torch.randint(10, 100, (2, 16), generator=torch.Generator().manual_seed(0))
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    takes = inspect.signature(model.forward).parameters
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder and "decoder_input_ids" in takes else {}
    no_cache = {"use_cache": False} if "use_cache" in takes else {}
    yield text | decoder | no_cache
    yield text | decoder
    size = getattr(getattr(model.config, "vision_config", None), "image_size", 224)
    image = {"pixel_values": torch.randn(2, 3, *(size if isinstance(size, list | tuple) else (size, size)))}
    yield text | decoder | image
    yield text | image | {"qformer_input_ids": ids}
    yield text | {"pixel_values": image["pixel_values"][:, None], "qformer_input_ids": ids}
    yield text | {"pixel_values": image["pixel_values"][:, None], "image_attention_mask": torch.ones(2, 16, 1).long()}
    yield text | decoder | {"bbox": torch.zeros(2, 16, 4)}
    yield decoder | image
    yield {"decoder_input_ids": ids, "flattened_patches": torch.rand(2, 8, 66)}


def logits(model, inputs):
    torch.manual_seed(0)
    with torch.no_grad():
        return model(**inputs).logits.double().clamp(min=-1e4)  # some mask tokens with the lowest float


def first_that_works(attempt, options):
    errors = []
    for option in options:
        try:
            return attempt(option)
        except Exception as error:
            traceback.print_exc()  # to output.txt, for --keep
            errors.append(error)
    raise errors[0]


def load(auto, folder):
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    return model.eval(), sorted(report["missing_keys"])


def build_base(name, auto, folder, layers, **shape):
    made = tiny_model(name, auto, layers, **shape)
    inputs, expected = first_that_works(lambda inputs: (inputs, logits(made, inputs)), inputs_for(made))
    made.save_pretrained(folder)
    model, missing = load(auto, folder)
    if missing:
        raise Unbuildable(f"plain save and load loses {missing[0]}")
    base = logits(model, inputs)
    if not base.isfinite().all():
        raise Unbuildable("its logits are not finite")
    if not (base - expected).norm() <= 1e-4 * base.norm():
        steady = logits(model, inputs).equal(base)
        raise Unbuildable("plain save and load changes it" if steady else "it is not deterministic")
    return model, inputs, base


def text_tower(model):
    """The causal LM of the text config, around the container's own layers. Adapting it adapts the container."""
    with torch.device("meta"):
        tower = tf.AutoModelForCausalLM.from_config(model.config.get_text_config())
    wanted = tower.base_model.state_dict().keys()
    same = [
        part for part in model.modules() if isinstance(part, tf.PreTrainedModel) and part.state_dict().keys() == wanted
    ]
    if type(tower) is type(model) or not same:
        raise Unbuildable("it has no text tower that AutoModelForCausalLM knows")
    setattr(tower, tower.base_model_prefix, same[0])
    return tower


def add_lora(model, inputs, task, level, args):
    """Level 0 is what a user would write. Later ones leave out what PEFT cannot adapt."""
    part = text_tower(model) if args.text_tower else model
    experts = {
        ".".join(name.split(".")[-2:])
        for name, parameter in part.named_parameters()
        if parameter.ndim == 3 and "expert" in name and "conv" not in name
    }
    linear = {name: module for name, module in part.named_modules() if isinstance(module, torch.nn.Linear)}
    odd = [name for name, module in linear.items() if type(module).forward is not torch.nn.Linear.forward]
    odd += [name for name in linear if re.search(r"(mixer|mamba)\.out_proj$", name)]
    targets = {"target_modules": "all-linear", "exclude_modules": odd if level and odd else None}
    if level == 2:  # PEFT shortens "all-linear" to last names, which can be those of other modules too
        head = part.get_output_embeddings()
        targets = {
            "target_modules": [name for name, module in linear.items() if name not in odd and module is not head]
        }
    targets["target_parameters"] = sorted(experts) if experts and level < 3 else None
    if args.ends:
        ends = [part.get_input_embeddings(), part.get_output_embeddings()][level > 0 :]
        targets = {"target_modules": [name for name, module in part.named_modules() if any(module is e for e in ends)]}
    task = task if hasattr(part, "prepare_inputs_for_generation") else None
    live = peft.get_peft_model(part, peft.LoraConfig(r=4, lora_alpha=8, task_type=task, **targets)).eval()
    torch.manual_seed(1)
    for name, parameter in live.named_parameters():
        if "lora_" in name and parameter.requires_grad:
            parameter.data.normal_(0, 0.08)
    bypassed = untrainable(model, inputs)
    for layer in bypassed:
        layer.lora_B["default"].weight.data.zero_()
    notes = [["", "head alone" if args.ends else "without odd linear layers", "by name", "without experts"][level]]
    notes += ["experts"] if live.peft_config["default"].target_parameters else []
    notes += [f"{len(bypassed)} layers left at zero"] if bypassed else []
    return live, logits(model, inputs), notes


def adapted(auto, base, inputs, args):
    """The model and what `add_lora` gives, at the first level that PEFT accepts."""
    task = "SEQ_2_SEQ_LM" if auto is tf.AutoModelForSeq2SeqLM and not args.text_tower else "CAUSAL_LM"

    def adapt(level):
        model = load(auto, base)[0]
        return model, *add_lora(model, inputs, task, level, args)

    return first_that_works(adapt, range(4))


def untrainable(model, inputs):
    """Layers whose `.weight` the model reads without calling them. No gradient reaches their LoRA, so B stays zero."""
    idle = {layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.Linear)}
    hooks = [layer.register_forward_hook(lambda layer, *_: idle.discard(layer)) for layer in idle]
    before = logits(model, inputs)
    for hook in hooks:
        hook.remove()

    def matter(layers):
        weights = {layer.base_layer: layer.base_layer.weight for layer in layers}
        for layer, weight in weights.items():
            layer.weight = torch.nn.Parameter(weight.flip(0) * 2)
        after = logits(model, inputs)
        for layer, weight in weights.items():
            layer.weight = weight
        return not after.equal(before)

    return [layer for layer in idle if matter([layer])] if idle and matter(idle) else []


def one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300].removeprefix("Unbuildable: ")


def where(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{one_line(error)} [{Path(frame.filename).name}:{frame.lineno}]"


def check(name, args, folder, note):
    """`note` records the verdict that holds if the process dies next."""
    auto = next(auto for auto, names in AUTOS.items() if name in names)
    try:
        _, inputs, base = first_that_works(lambda n: build_base(name, auto, folder / "base", n), (2, 4, None))
        model, live, wanted, notes = adapted(auto, folder / "base", inputs, args)
        live.save_pretrained(folder / "adapter", save_embedding_layers=False)
        if not (change := (base - wanted).norm()) > 1e-3 * (base - base.mean((0, 1))).norm():
            raise Unbuildable("the adapter does not move the logits")
    except Exception as error:
        return UNBUILT, one_line(error) if isinstance(error, Unbuildable) else where(error)
    note(CRASHED, "the product ran out of time or memory, or died")
    try:
        result = materialize(folder / "base", folder / "adapter", folder / "merged", engine=args.engine)
        engine = result.manifest["engine"]
        verdict, detail = RIGHT, engine
    except MaterializeError as error:
        verdict, detail = REFUSED, one_line(error).replace(f"{folder}/", "")
    except Exception as error:
        verdict, detail = CRASHED, where(error)
    note(UNBUILT, "the comparison ran out of time or memory")
    try:
        live.merge_and_unload()
        peft_error = float((logits(model, inputs) - wanted).norm() / change)
        notes.append(f"PEFT's own merge: {peft_error:.2g}")
    except Exception as error:
        peft_error = float("inf")
        notes.append(f"PEFT's own merge: {one_line(error)}")
    if verdict == REFUSED and args.ends and TOLERANCE <= peft_error < float("inf"):
        return RIGHT, f"rightly refused, as no merge is exact: {detail}"
    if verdict == RIGHT:
        try:
            merged, missing = load(auto, folder / "merged")
            error = float((logits(merged, inputs) - wanted).norm() / change)
        except Exception as error:
            return WRONG, f"{engine}; the output does not run: {where(error)}"
        ours, reference = merged.state_dict(), model.state_dict() if peft_error < TOLERANCE else {}
        differ = [
            key for key, value in reference.items() if key not in ours or not value.allclose(ours[key], atol=1e-5)
        ]
        notes.insert(0, f"error {error:.2g}")
        if missing or differ:
            notes.append(f"{len(missing + differ)} tensors are missing or not PEFT's, from {(missing + differ)[0]}")
        if missing or differ or not error < TOLERANCE:
            verdict = WRONG
    return verdict, "; ".join(filter(None, [detail, *notes]))


def summary(verdicts):
    """The last line, and whether the survey passed."""
    right, wrong, unbuilt = (verdicts.count(verdict) for verdict in (RIGHT, WRONG, UNBUILT))
    line = f"{right}/{len(verdicts) - unbuilt} right, {wrong} silently wrong, {unbuilt} not buildable"
    return line, 0 < right == len(verdicts) - unbuilt
