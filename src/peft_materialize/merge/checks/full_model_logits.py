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
from .trainer_record import NOISE_MARGIN, computed_rows, in_precision, recorded_rows
from .verification import describe_logits


def record_of(merge: FullFineTune) -> TrainerRecord:
    """Return the record to compare the output with, or raise if the check cannot run."""
    if merge.record is None:
        raise MaterializeError(
            f"{merge.model.label} is a full model without a trainer's record, so its logits cannot be checked",
            "train with RecordCallback, or check its hashes alone",
        )
    if merge.recipe.scale != (1,) or merge.recipe.prompts:
        raise MaterializeError(
            "a full model is checked on its record's own prompts, and at scale 1", "drop --scale and --prompts"
        )
    record = read_trainer_record(merge.record)
    if not record.has_logits:
        raise MaterializeError(
            f"the record of {merge.model.label} has no logits, as its trainer could not safely run the model",
            "check its hashes alone",
        )
    return record


def check_full_model_logits(folder: Path, merge: FullFineTune) -> LogitReport:
    """Check the output in `folder` against the trainer's record.

    It may differ by the noise of its precision, and by the tolerance times the base's distance from the record.
    """
    check_fits_in_memory(merge)
    record = record_of(merge)
    load = loader_for(merge)
    output = open_base(LocalFolder(folder))
    base = merge.base
    precision = merge.plan.main_dtype if record.precision == "float32" else record.precision
    trained_rows = recorded_rows(record, "on")
    base_rows = None
    with using_peft(), exact_arithmetic():
        with running("the output", lambda: load(output, output.config), merge) as model:
            output_rows = computed_rows(model, record)
            noisy_rows = computed_rows(in_precision(model, precision), record)
        if base and _have_same_head(base.config, output.config):
            with running("the base", lambda: load(base, base.config), merge) as model:
                base_rows = computed_rows(model, record)

    tolerance = merge.recipe.tolerance
    noise = NOISE_MARGIN * listed_kl(output_rows, noisy_rows) + 10 * NOISE
    effect = listed_kl(trained_rows, base_rows or trained_rows)
    conclusive = base_rows is None or effect > noise
    report = listed_report(trained_rows, base_rows or trained_rows, output_rows, tolerance, conclusive, "trainer")
    if not report.kl <= noise + tolerance * effect:  # NaN fails too
        raise CheckFailed(
            f"the output's logits differ from the trainer's: {describe_logits(report)}",
            "check that the checkpoint's files are whole and unchanged, and that --base is the run's own",
        )
    return report


def _have_same_head(first: dict[str, object], second: dict[str, object]) -> bool:
    """Return whether models with these two configs give logits that can be compared."""
    same_vocabulary = text_settings(first).get("vocab_size") == text_settings(second).get("vocab_size")
    return bool(same_vocabulary and first.get("architectures") == second.get("architectures"))
