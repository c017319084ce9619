"""OpenRLHF. Beside DeepSpeed's `global_stepN`, it saves a transformers or PEFT folder if it is asked to."""

from .format import TrainerFormat

FORMAT = TrainerFormat(
    step_names=(r"global_step(\d+)_hf",),
    run_folders=("_actor",),
    harmless=(r"(best_)?global_step\d+(_hf)?/|_(actor|critic)/",),
)
