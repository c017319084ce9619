"""The logit check of a full fine-tune. It has no live model to rebuild, so only the trainer's record can judge it."""

from pathlib import Path

from peft_materialize.common.errors import CheckFailed, MaterializeError
from peft_materialize.common.locations.location import LocalFolder
from peft_materialize.formats.architecture.configs import text_settings
from peft_materialize.formats.architecture.quiet import using_peft
from peft_materialize.merge.compute.kernels.precision import exact_arithmetic
from peft_materialize.merge.inputs.adapters.record import TrainerRecord, read_trainer_record
from peft_materialize.merge.inputs.base import open_base
from peft_materialize.merge.manifest import LogitReport
from peft_materialize.merge.planning.full_model import FullFineTune

from .logits import loader_for, running
from .memory import check_fits_in_memory
from .sampling import NOISE, listed_kl, listed_report
from .trainer_record import NOISE_MARGIN, computed, in_precision, recorded
from .verification import describe_logits


def record_of(merge: FullFineTune) -> TrainerRecord:
    """Raises if the check cannot run."""
    if merge.record is None:
        raise MaterializeError(
            f"{merge.model.label} is a full model without a trainer's record, so its logits cannot be checked",
            "train with RecordCallback, or check its hashes alone",
        )
    if merge.recipe.scale != (1,) or merge.recipe.prompts:
        raise MaterializeError(
            "a full model is checked on its record's own prompts, and at scale 1", "drop --scale and --prompts"
        )
    return read_trainer_record(merge.record)


def check_full_model_logits(folder: Path, merge: FullFineTune) -> LogitReport:
    """The output may differ from the record by the noise of its precision, and by a share of the base's distance."""
    check_fits_in_memory(merge)
    record, load, tolerance = record_of(merge), loader_for(merge), merge.recipe.tolerance
    output, base, on = open_base(LocalFolder(folder)), merge.base, recorded(record, "on")
    precision = merge.plan.main_dtype if record.precision == "float32" else record.precision
    with using_peft(), exact_arithmetic():
        with running("the output", lambda: load(output, output.config), merge) as model:
            ours = computed(model, record)
            noise = NOISE_MARGIN * listed_kl(ours, computed(in_precision(model, precision), record)) + 10 * NOISE
        of_base = on
        if base and _same_outputs(base.config, output.config):
            with running("the base", lambda: load(base, base.config), merge) as model:
                of_base = computed(model, record)
    effect = listed_kl(on, of_base)
    report = listed_report(on, of_base, ours, tolerance, of_base is on or effect > noise, "trainer")
    if not report.kl <= noise + tolerance * effect:
        raise CheckFailed(
            f"the output's logits differ from the trainer's: {describe_logits(report)}",
            "check that the checkpoint's files are whole and unchanged, and that --base is the run's own",
        )
    return report


def _same_outputs(first: dict[str, object], second: dict[str, object]) -> bool:
    same_vocabulary = text_settings(first).get("vocab_size") == text_settings(second).get("vocab_size")
    return bool(same_vocabulary and first.get("architectures") == second.get("architectures"))
