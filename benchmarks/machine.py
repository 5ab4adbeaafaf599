"""The hardware and software on which results were measured."""

import os
import platform
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

PACKAGES = ("pseudosig", "torch", "torch-geometric", "schnetpack", "triton", "numba", "numpy", "ase")


def is_device_available(device: str) -> bool:
    return device == "cpu" or torch.cuda.is_available()


def describe_machine(device: str) -> dict[str, Any]:
    hardware = {
        "cpu": _get_cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "memory_gb": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9),
    }
    if device == "cuda":
        hardware["gpu"] = torch.cuda.get_device_name()
    versions = {"python": platform.python_version(), "system": platform.platform(), "cuda": torch.version.cuda}
    versions |= {name: next((found.version for found in distributions(name=name)), None) for name in PACKAGES}
    return {"device": device, "hardware": hardware, "versions": versions}


def format_hardware(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else f"{_get_cpu_name()}, {torch.get_num_threads()} core(s)"


def _get_cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
