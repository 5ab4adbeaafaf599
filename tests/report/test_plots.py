import numpy as np
import pytest

from pseudosig_cli import api
from pseudosig_cli.report import pages
from pseudosig_cli.report.plots import compute_normal_coverage
from pseudosig_cli.report.weights import WeightSummary
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.workflows.evaluate import Evaluation, evaluate_model


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
def test_page_size_is_bounded_for_many_molecules(run, parse_page, tmp_path):
    model = api.load(run).model
    random = np.random.default_rng(0)
    small = evaluate_model(model, RunDirectory(run), None, network_only=False)
    indices = random.integers(len(small.rows), size=100_000)
    large = Evaluation(
        model,
        small.run,
        small.rows.take(indices),
        small.labels[indices],
        small.prediction.take(indices),
        small.scores | {"n": len(indices)},
    )
    for column in (large.labels, large.prediction.value, large.prediction.epistemic):
        column *= random.lognormal(0, 0.1, len(indices))
    large.prediction.std[:] = 0.3
    pages.write_evaluation(tmp_path / "out.html", [large], overwrite=False)
    page = parse_page(tmp_path / "out.html")
    assert (tmp_path / "out.html").stat().st_size < 1_000_000
    assert "count" in page.get_plot_texts("Parity") and "RMSE by group" not in page.get_plot_texts("Error against std")
    assert "No molecule has a larger std" in page.text


def test_normal_coverage_is_nominal_only_for_true_std():
    random = np.random.default_rng(0)
    levels = np.array([0, 0.5, 0.9, 1])
    std = random.uniform(0.1, 2, 20_000)
    error = np.abs(random.normal(0, std))
    assert compute_normal_coverage(std, error, levels) == pytest.approx(levels, abs=0.01)
    assert compute_normal_coverage(std / 2, error, levels) == pytest.approx([0, 0.264, 0.589, 1], abs=0.01)


def test_weight_summary_statistics():
    uniform = WeightSummary(np.ones(10), True)
    skewed = WeightSummary(np.array([5.5] + [0.5] * 9), True)
    assert (uniform.effective_count, uniform.top_decile_fraction) == (10, pytest.approx(0.1))
    assert (skewed.effective_count, skewed.top_decile_fraction) == (3, pytest.approx(0.55))


@pytest.mark.parametrize(
    ("value", "resolution", "expected"),
    [(-11234.56789, 0.25, "−11,234.568"), (1234.5, None, "1,234"), (1.2342e-20, 2e-21, "1.234e−20"), (0, 0, "0.00")],
)
def test_format_number_rounds_to_resolution(value, resolution, expected):
    assert pages.format_number(value, resolution) == expected
