"""`python -m factual_dpo.train`: the `train` command, in the form that `accelerate launch` starts on every rank."""

import sys

from factual_dpo.cli.training import run_training
from factual_dpo.console import plain_errors

if __name__ == "__main__":
    with plain_errors():
        run_training(sys.argv[1:])
