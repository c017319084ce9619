from axolotl.integrations.base import BasePlugin

from peft_materialize.trainer import RecordCallback


class Record(BasePlugin):
    def add_callbacks_pre_trainer(self, cfg, model):
        return [RecordCallback()]
