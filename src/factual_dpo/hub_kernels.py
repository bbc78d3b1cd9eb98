"""On processors with AVX-512 BF16, importing bitsandbytes downloads code from the Hub and runs it, unasked.

PEFT imports it for every adapter, on GPU machines too. The kernel is for 4-bit inference on a CPU, which has another.
"""

import logging
import os

_KERNEL = "kernels-community/quantization-bitsandbytes"


def decline_hub_kernel() -> None:
    """Point its loader at nothing, and drop the warning that follows. A user's own `LOCAL_KERNELS` stands."""
    os.environ.setdefault("LOCAL_KERNELS", f"{_KERNEL}={os.devnull}")
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    logger.addFilter(lambda record: "from kernels-community" not in str(record.msg))
