from swift.callbacks import callbacks_map

from peft_materialize.trainer import RecordCallback

callbacks_map["record"] = lambda args, trainer: RecordCallback()
