"""materialize itself, noting the CPU seconds of the shard that took longest: timed_shards.py FILE FLAGS..."""

import sys
import time
from pathlib import Path

from peft_materialize.cli.main import main
from peft_materialize.merge.outputs.shards import Shard

seconds, write = [], Shard.write


def timed(*arguments):
    began = time.thread_time()
    result = write(*arguments)
    seconds.append(time.thread_time() - began)
    return result


Shard.write = timed
code = main(sys.argv[2:])
Path(sys.argv[1]).write_text(str(max(seconds)))
sys.exit(code)
