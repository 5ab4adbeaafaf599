"""The libraries that pseudosig is compared with, tuned as far as possible without changing their networks."""

from importlib.util import find_spec

# glibc otherwise returns each step's tensors to the kernel. pseudosig does the same with mallopt.
ALLOCATOR_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(16 << 30), "MALLOC_MMAP_THRESHOLD_": str(4 << 30)}

PACKAGES = {"PyG": "torch_geometric", "SchNetPack": "schnetpack"}
BACKBONES = {"PyG": ("schnet", "dimenetpp"), "SchNetPack": ("schnet", "painn")}


def find_installed_peers(backbone: str) -> list[str]:
    """Return the installed libraries that implement `backbone`."""
    return [name for name, package in PACKAGES.items() if backbone in BACKBONES[name] and find_spec(package)]


def list_missing_peers() -> list[str]:
    missing = [name for name, package in PACKAGES.items() if not find_spec(package)]
    return [f"Skipped {name}, which is not installed. See python -m benchmarks --help." for name in missing]
