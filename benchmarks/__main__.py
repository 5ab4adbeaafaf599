"""Measure pseudosig's speed and memory beside its peers, and compare each measurement with its target.

SchNetPack is a peer if it is on the path. Only its networks are imported, so it needs no dependencies:

    pip install --no-deps --target DIRECTORY schnetpack==2.1.1
    PYTHONPATH=DIRECTORY python -m benchmarks
"""

import argparse
import json
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks import (
    concurrency,
    inference,
    labeling,
    machine,
    memory,
    pipeline,
    prepare,
    roofline,
    selection,
    startup,
    training,
)
from benchmarks.measurement import Measurement, format_cells, print_table
from benchmarks.session import Session
from benchmarks.workloads import BACKBONE_OPTIONS

SECTIONS = {
    "training": training.measure_training,
    "inference": inference.measure_inference,
    "limit": roofline.measure_roofline,
    "concurrency": concurrency.measure_concurrency,
    "startup": startup.measure_startup,
    "memory": memory.measure_memory,
    "prepare": prepare.measure_prepare,
    "labeling": labeling.measure_labeling,
    "pipeline": pipeline.measure_pipeline,
    "selection": selection.measure_selection,
}
DEFAULT_SECTIONS = {"cpu": list(SECTIONS), "cuda": ["training", "inference", "limit", "concurrency"]}


def main() -> int:
    """Return the exit code: 1 if a section raised. A missed target is only reported: it depends on the machine."""
    options = _parse_options()
    report: dict[str, Any] = {**machine.describe_machine(options.device), "quick": options.quick, "sections": {}}
    print(", ".join(f"{key}: {value}" for key, value in report["hardware"].items()), flush=True)
    if options.quick:
        print("--quick only checks that the benchmarks run. Its measurements are not representative.")
    with (
        tempfile.TemporaryDirectory() as directory,
        Session(options.device, options.quick, Path(directory), options.backbones, options.compile) as session,
    ):
        for name in options.sections or DEFAULT_SECTIONS[options.device]:
            report["sections"][name] = _run_section(name, session)
            if options.json:  # after each section, so that an interruption keeps the finished ones
                options.json.write_text(json.dumps(report, indent=2) + "\n")
    return int(any(section["error"] for section in report["sections"].values()))


def _run_section(name: str, session: Session) -> dict[str, Any]:
    start_time = time.perf_counter()
    results = []
    error = None
    try:
        for result in SECTIONS[name](session):
            results.append(result)
            print(result if isinstance(result, str) else "  ".join(format_cells(result)), flush=True)
    except Exception:
        error = traceback.format_exc()
        print(error, flush=True)
    seconds = time.perf_counter() - start_time
    measurements = [result for result in results if isinstance(result, Measurement)]
    print_table(f"{name} ({seconds:.0f} s)", measurements)
    notes = [result for result in results if isinstance(result, str)]
    return {"seconds": seconds, "figures": [item.to_json() for item in measurements], "notes": notes, "error": error}


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_option = parser.add_argument
    add_option("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; default: all; CUDA: the first 4")
    add_option("--device", choices=DEFAULT_SECTIONS, default="cpu")
    add_option("--backbones", nargs="+", choices=BACKBONE_OPTIONS, default=list(BACKBONE_OPTIONS), help="to time")
    add_option("--no-compile", dest="compile", action="store_false", help="on CUDA, skip PyG under torch.compile")
    add_option("--json", type=Path, metavar="OUT", help="write every sample, the hardware and the versions")
    add_option("--quick", action="store_true", help="tiny sizes, to check that the benchmarks run")
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if not machine.is_device_available(options.device):
        parser.error(f"torch finds no {options.device} device")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"{options.json.parent} is not a directory")
    return options


if __name__ == "__main__":
    raise SystemExit(main())
