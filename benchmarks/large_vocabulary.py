"""Compare peak memory on two ranks for a small Llama with 128,256 words. PyTorch needs about 20 GB for it."""

import tempfile
from pathlib import Path

from compare import OURS, run
from harness import conclude, confine, table

MOST_MEMORY = 0.5

if __name__ == "__main__":
    confine()
    with tempfile.TemporaryDirectory() as caches:
        runs = {mode: run("many_words", mode, Path(caches), 1, watch_memory=True) for mode in (OURS, "ddp", "fsdp")}
    print(table({mode: [x["pss_mib"], x["step_s"]] for mode, x in runs.items()}, ["Peak MiB", "Step, s"]))
    share = runs.pop(OURS)["pss_mib"] / min(x["pss_mib"] for x in runs.values())
    conclude({f"memory {share:.2f}, at most {MOST_MEMORY}": share <= MOST_MEMORY})
