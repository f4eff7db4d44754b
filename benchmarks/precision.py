"""Time bfloat16 beside our float32 and PyTorch's autocast, on two cores.

    python benchmarks/precision.py [WORKLOAD ...]

The targets hold for processors with AVX512-BF16 or AMX. On others, only our own two times are taken.
"""

import sys
import tempfile
from pathlib import Path

from compare import OURS, run
from harness import conclude, confine, table

from shardwright.runtime.cpu import bfloat16

LEAST_GAINS = {"our float32": 1.5, "autocast": 1.2}


def gains(name: str, caches: Path) -> list[float]:
    narrow, others = run(name, OURS, caches, 5, "--bfloat16")["step_s"], [run(name, OURS, caches, 5)["step_s"]]
    if bfloat16.offered():
        others.append(min(run(name, mode, caches, 5, "--bfloat16")["step_s"] for mode in ("single", "ddp")))
    return [seconds / narrow for seconds in others]


if __name__ == "__main__":
    confine()
    with tempfile.TemporaryDirectory() as caches:
        rows = {name: gains(name, Path(caches)) for name in sys.argv[1:] or ["gpt_plain", "llama", "mixtral", "vit"]}
    print(table(rows, [f"Times as fast as {other}" for other in LEAST_GAINS][: 1 + bool(bfloat16.offered())]))
    if not bfloat16.offered():
        sys.exit("This processor has no instructions for bfloat16, so the targets were not measured.")
    conclude(
        {
            f"{name}: {gain:.2f} times {other}, at least {least}": gain >= least
            for name, own in rows.items()
            for gain, (other, least) in zip(own, LEAST_GAINS.items(), strict=True)
        }
    )
