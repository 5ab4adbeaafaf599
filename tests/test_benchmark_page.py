"""The benchmark page and the README's figures are rendered from the results files."""

import json

from benchmarks import machine
from benchmarks.measurement import Measurement
from benchmarks.page.render import HEADLINE_PATTERN, PAGE_FILE, README_FILE, render_template


def build_result(method, seed, mae, cache=None):
    scores = [{"data": "test", "mae": mae, "coverage90": 0.9, "skipped": 0}]
    result = {"case": "esol", "split": "random", "method": method, "cache": cache, "seed": seed, "scores": scores}
    return result | {"seconds": 178, "hardware": "CPU, 1 core(s)", "version": "0.6.0"}


def test_committed_pages_match_results():
    """If this fails, run `python -m benchmarks.page`."""
    assert PAGE_FILE.read_text() == render_template("benchmarks")
    assert HEADLINE_PATTERN.findall(README_FILE.read_text()) == [render_template("headline")]


def test_accuracy_tables_count_each_seed_once_and_select_best_baseline(tmp_path):
    results = [
        build_result("pseudosig", 0, 0.40, "empty"),
        build_result("pseudosig", 0, 9.99, "shared"),
        build_result("pseudosig", 1, 0.44, "shared"),
        build_result("ridge-descriptors", None, 0.7),
        build_result("ridge-morgan", None, 0.6),
        build_result("forest-descriptors", 0, 0.65),
    ]
    (tmp_path / "accuracy.json").write_text(json.dumps(dict(enumerate(results))))
    assert "| 0.420 ± 0.028 |  | 0.650 (descriptors) | 0.600 (morgan) |" in render_template("benchmarks", tmp_path)
    assert "(ESOL), logS |  | 0.600 | 0.420 | 90% | 3 |" in render_template("headline", tmp_path)


def test_speed_tables_list_measured_sections(tmp_path):
    measurements = [
        Measurement("training", [1000, 4220, 5000], "mol/s", "PyG", [1000], lower_bound=8),
        Measurement("help", [0.1], "s", upper_bound=0.5),
    ]
    sections = {
        "measured": {"figures": [item.to_json() for item in measurements], "notes": ["A note."]},
        "failed": {"figures": [], "notes": []},
    }
    report = machine.describe_machine("cpu") | {"quick": False, "sections": sections}
    (tmp_path / "speed-cpu.json").write_text(json.dumps(report))
    page = render_template("benchmarks", tmp_path)
    assert "| training | 4,220 mol/s | 1,000 (PyG) | 4.22 | ≥ 8, **missed** |\n" in page
    assert "| help | 0.100 s | | | ≤ 0.5, met |\n" in page
    assert "A note." in page and "failed" not in page
