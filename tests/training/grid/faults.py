"""For each fix to training, the cells that are wrong without it. Together they are the core."""

from .cells import Cell

_SUMS = "bf16 summed in fp32"

FAULTS = {
    "offload-sums": [
        Cell("2 cpu", "bf16", "three"),
        Cell("2 cpu", accumulation="by hand", weights="idle", clip=0.2),
        Cell("1 cpu", accumulation="two backwards"),
    ],
    "zero2-sums": [Cell("2", accumulation="two backwards"), Cell("2", accumulation="three")],
    "zero3-sums": [
        Cell(place, accumulation="three", weights="idle", clip=0.2) for place in ("3", "3 nvme")
    ],
    "swapped-weights": [Cell("3 nvme nvme", accumulation="three")],
    "prefetch-once": [Cell("3 nvme nvme", accumulation="by hand", weights="lora reentrant")],
    "reads-in-flight": [Cell("3 nvme nvme", accumulation="three", resume="load_state_dict")],
    "zero3-retain-graph": [Cell("3", accumulation="two losses", tuning="small buckets")],
    "bf16-retain-graph": [Cell("0", "bf16", "two losses")],
    "old-flat-weights": [Cell("2", ranks=2)],
    "gradient-hooks": [Cell("3", "fp16", event="overflow in a bias")],
    "second-gradient": [Cell(place, weights="lora twice") for place in ("2 cpu", "3")],
    "zero1-overlap": [Cell("1 cpu", accumulation="three", weights="idle", tuning="overlap")],
    "ranks-differ": [Cell("2", weights="routed", ranks=2)],
    "late-boundary": [Cell("1", accumulation="by hand after backward")],
    "any-forward": [Cell("1", _SUMS, "three", loss="from the module")],
    "zero1-fp32-sums": [Cell("1 cpu", _SUMS, ranks=2)],
    "zero1-leftovers": [Cell("1 cpu", _SUMS, "two losses", optimizer="SGD", ranks=2)],
    "cpu-scattered": [Cell("2", tuning="scattered", ranks=2)],
    "flat-weights": [Cell("2", ranks=2)],
    "bf16-ranks": [Cell("0", "bf16", ranks=2)],
    "bf16-last-batch": [Cell("1", _SUMS, ranks=2)],
    "fp32-clip": [Cell(clip=0.2)],
    "zero-loss": [Cell("1", _SUMS, event="zero loss")],
    "bf16-optimizer": [Cell("1", _SUMS, resume="whole")],
    "fp32-sums-no-zero": [Cell("0", _SUMS)],
    "fp16-no-zero": [Cell("0", "fp16", optimizer="AdamW", event="overflow")],
    "fp16-steps": [Cell("0", "fp16")],
    "bf16-no-scale": [Cell("0", "bf16", optimizer="AdamW")],
    "scale-growth": [Cell(place, "fp16", event="scale grows") for place in ("2", "3 cpu")],
    "fixed-scale": [Cell("0", "fp16", event="fixed scale")],
    "fp16-mask": [Cell("0", "fp16")],
    "zero1-overflow": [Cell("1", "fp16", event="overflow in a bias", ranks=2)],
    "whole-loss": [Cell("2", accumulation="three", loss="penalty")],
    "stale-masters": [
        Cell("0", "bf16", resume="no optimizer"),
        Cell("2", resume="through .data"),
        Cell("2 cpu", "bf16", resume="one value through .data"),
        Cell("0", "fp16", optimizer="SGD", resume="one value through .data"),
        Cell("0", "fp16", resume="assigned to .data"),
        Cell("1", _SUMS, resume="assigned to .data"),
        Cell("2", resume="assigned to .data"),
        Cell("3", resume="assigned to .data"),
        Cell("2", resume="put back after a save"),
        Cell("3 cpu cpu", resume="load_state_dict"),
    ],
    "weights-alone": [
        *(Cell("3", resume=how) for how in ("module only", "no optimizer", "other groups")),
        Cell("2", resume="other groups"),
    ],
    "bf16-checkpoint": [Cell("0", "bf16", resume="whole")],
    "frozen-on-disk": [Cell("3 nvme nvme", weights="frozen", resume="whole")],
    "saved-clipping": [Cell("2", clip=0.2, resume="other clipping")],
    "first-step": [Cell("0", "fp16")],
    "zero-first-step": [Cell("2"), Cell("3")],
    "torch-adagrad": [
        Cell("2", optimizer="Adagrad", scheduler="given", groups="two", resume="whole")
    ],
    "adagrad-state": [Cell("0", "fp16", optimizer="Adagrad", resume="whole")],
    "swap-counts": [Cell("3 nvme", optimizer="AdamW")],
    "untrained-groups": [
        Cell("2 cpu", optimizer="ours", scheduler="kept", groups="one empty", resume="whole"),
        Cell("3", groups="one frozen", weights="frozen"),
    ],
    "idle-weights": [Cell(place, weights="idle", resume="whole") for place in ("0", "2")],
}

CORE = list(dict.fromkeys(cell for cells in FAULTS.values() for cell in cells))
