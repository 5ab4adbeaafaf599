"""The results of finished runs: a JSON object with one line for each run."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from pseudosig_cli import filesystem

REPOSITORY = Path(__file__).parents[1]
DOCS_DIRECTORY = REPOSITORY / "docs"


def read_results(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def add_result(path: Path, name: str, result: dict[str, Any]) -> None:
    """Store `result` under `name`, with five significant digits. Concurrent processes may share `path`."""
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}"))
    with FileLock(path.with_suffix(".lock")):
        results = read_results(path) | {name: rounded}
        lines = [f"{json.dumps(key)}: {json.dumps(results[key])}" for key in sorted(results)]
        filesystem.write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")
