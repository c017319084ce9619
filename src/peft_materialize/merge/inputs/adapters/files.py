"""The files of one adapter, as the planner gets them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from peft_materialize.common.files.contents import inline, unhashed
from peft_materialize.common.files.digests import InputFile
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.formats.tensors.sources import Tensors
from peft_materialize.merge.inputs.roles import ADAPTER_CONFIG, NEW_EMBEDDINGS
from peft_materialize.merge.inputs.sharded import Shards

WEIGHTS_ROLE = "weights"  # the name of a lone weights file in the key, so that renaming the file keeps the key


@dataclass(frozen=True, kw_only=True)
class AdapterFiles:
    """Everything in a checkpoint that can change the merged model. A merge's key has all of it."""

    label: str = unhashed()
    weights_files: Mapping[str, InputFile] = inline()  # one file, or a trainer's shards
    shards: Shards | None = unhashed(None)  # reads `weights_files`, if they are shards
    companions: Mapping[str, InputFile] = inline()  # adapter_config.json and new_embeddings.safetensors
    side_files: Mapping[str, InputFile] = inline()  # the tokenizer, template, processor and generation settings
    extra_weights: Mapping[str, InputFile] = field(default_factory=dict)  # trained beside the adapter, and saved whole
    layers: Mapping[str, InputFile] = field(default_factory=dict)  # sentence-transformers' pooling and dense layers
    adapter_name: str | None = None  # which adapter to take, where the shards may hold several

    @property
    def weights(self) -> InputFile:
        """The adapter's weights file, or the first of its shards."""
        return next(iter(self.weights_files.values()))

    @property
    def config(self) -> InputFile | None:
        """The adapter's config. A bare weights file has none."""
        return self.companions.get(ADAPTER_CONFIG)

    @property
    def new_embeddings(self) -> InputFile | None:
        """The file with the rows of added tokens, if there is one."""
        return self.companions.get(NEW_EMBEDDINGS)

    def read(self) -> Tensors:
        """Return the adapter's tensors by their stored keys. Only headers are read here."""
        return self.shards.read() if self.shards else read_tensors(self.weights)
