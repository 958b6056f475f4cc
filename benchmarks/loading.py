"""The memory that each rank adds while an unedited script loads a model and saves it again.

This process starts the ranks with `aliquot run`, and reads their sizes from /proc.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 2**20
PHASES = ("load", "save")


def resident(pid: int) -> int:
    """All of it: private pages, mapped files and shared memory."""
    rows = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return 1024 * next(int(row[1]) for row in rows if row[0] == "VmHWM:")


def run_rank(folder: Path, name: str, dtype: str) -> None:
    import accelerate
    import torch
    import transformers

    def pause(event: str, **seen: int) -> None:
        """Until the measuring process has looked."""
        accelerator.wait_for_everyone()
        mark = folder / f"{event}-{accelerator.process_index}"
        mark.with_suffix(".partial").write_text(json.dumps({"pid": os.getpid(), **seen}))
        mark.with_suffix(".partial").rename(mark)
        while mark.exists():
            time.sleep(0.01)

    config = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": 1}
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    # These import the code, which is no part of a model's memory.
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    torch.optim.AdamW([torch.zeros(1)])
    pause("start")
    model = kind.from_pretrained(name, dtype=dtype)
    model, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    sizes = [each.nbytes for each in model.parameters()]
    pause("load", whole=sum(sizes), largest=max(sizes))
    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        model.module.save_pretrained(folder / "saved", state_dict=weights)
    pause("save", whole=sum(sizes), largest=max(sizes))


def measure(arguments: argparse.Namespace, folder: Path) -> None:
    command = [sys.executable, "-m", "aliquot", "run", f"--num_processes={arguments.ranks}"]
    command += [f"--transport={arguments.transport}", __file__, f"--in-rank={folder}"]
    command += [f"--model={arguments.model}", f"--dtype={arguments.dtype}"]
    start: list[int] = []
    with subprocess.Popen(command) as job:
        for event in ("start", *PHASES):
            marks = [folder / f"{event}-{rank}" for rank in range(arguments.ranks)]
            while not all(map(Path.exists, marks)):
                if job.poll() is not None:
                    sys.exit("the job has ended")
                time.sleep(0.01)
            seen = [json.loads(each.read_text()) for each in marks]
            if event == "start":
                for each in seen:  # The kernel's high-water mark starts again from here.
                    Path(f"/proc/{each['pid']}/clear_refs").write_text("5")
                start = [resident(each["pid"]) for each in seen]
            else:
                added = [resident(each["pid"]) - at for each, at in zip(seen, start, strict=True)]
                whole, largest = seen[0]["whole"] // MIB, seen[0]["largest"] // MIB
                print(
                    f"{event}: the ranks have added at most {[each // MIB for each in added]} MiB; "
                    f"a share is {whole // arguments.ranks}, and the largest tensor {largest}"
                )
            for each in marks:
                each.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--transport", default="c10d")
    parser.add_argument("--in-rank", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.in_rank:
        return run_rank(arguments.in_rank, arguments.model, arguments.dtype)
    with tempfile.TemporaryDirectory() as folder:
        measure(arguments, Path(folder))


if __name__ == "__main__":
    main()
