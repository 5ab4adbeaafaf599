import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from scipy.stats import spearmanr

from pseudosig_cli import api
from pseudosig_cli.data import cache
from pseudosig_cli.data.molecules import Label


def parse_number(text):
    return float(text.replace("−", "-").replace(",", ""))


def test_page_matches_commands_and_is_self_contained(cli, run, parse_page, tmp_path):
    result = cli("evaluate", run, "--json", "--report", "out.html")
    cli("pseudolabel", run, run / "test.h5", "-o", "test.csv")
    page = parse_page(tmp_path / "out.html")
    scores = json.loads(result.stdout)
    counts = json.loads(cli("info", run, "--json").stdout)["labels"]
    rows = list(csv.DictReader((tmp_path / "test.csv").read_text().splitlines()))
    labels = cache.read(run / "test.h5").labels["homo"].values
    column = {name: np.array([float(row[name]) for row in rows]) for name in ("homo", "std", "epistemic")}
    error = np.abs(column["homo"] - labels)

    assert "out.html" in result.stderr
    assert f"MAE{scores['mae']:#.3g} eV" in page.text and f"Coverage{scores['coverage90']:.1%}" in page.text
    assert f"{counts['train']} labels for training and {counts['valid']} for validation" in page.text
    assert f"error is {spearmanr(column['epistemic'], error).statistic:.2f};" in page.text.replace("−", "-")
    assert "The last episode trained on 50 pseudo-labels" in page.text and "xTB" not in page.text
    assert {"labels", "episodes", "1", "2"} <= set(page.get_plot_texts("Validation error"))
    assert sum(name.startswith("Plot") for name in page.images) == 8
    assert all(link.startswith("data:") for link in page.links) and not page.tags & {"script", "link"}
    for section, sort_keys in (("worst", error), ("least-certain", column["std"])):
        assert [card[0] for card in page.cards[section]] == [rows[index]["id"] for index in np.argsort(-sort_keys)[:8]]
    card = page.cards["worst"][0]
    worst = error.argmax()
    displayed = [card[3], card[5], *card[7].split(" to ")]
    expected = [labels[worst], *(float(rows[worst][name]) for name in ("homo", "lower", "upper"))]
    assert list(map(parse_number, displayed)) == pytest.approx(expected, abs=scores["mae"] / 100)


def test_report_path_is_checked_before_loading_run(cli, tmp_path):
    (tmp_path / "out.html").write_text("existing")
    (tmp_path / "directory.html").mkdir()
    assert "--overwrite" in cli("evaluate", "no-run", "--report", "out.html", code=1).stderr
    for name in ("data.h5", "directory.html"):
        assert "ends in .html" in cli("evaluate", "no-run", "--report", name, "--overwrite", code=1).stderr
    assert (tmp_path / "out.html").read_text() == "existing"


def test_page_with_one_molecule_and_no_history(cli, run, qm9_sample, parse_page, tmp_path):
    shutil.copytree(run, "bare", ignore=shutil.ignore_patterns("checkpoint*", "history*"))
    cache.write(tmp_path / "one.h5", qm9_sample.take(np.array([3])))
    (tmp_path / "out.html").write_text("old")
    cli("evaluate", "bare", "one.h5", "--report", "out.html", "--overwrite")
    page = parse_page(tmp_path / "out.html")
    assert [card[0] for card in page.cards["worst"]] == [qm9_sample.ids[3]] and not page.cards["least-certain"]
    assert "scored on 1 molecule of one.h5" in page.text and "Spearman–" in page.text
    assert "no learning curves" in page.text and "holds no pseudo-labels" in page.text
    assert page.get_plot_texts("Parity") and page.get_plot_texts("Calibration")


@pytest.mark.filterwarnings("error:Glyph", "error:constrained_layout")
def test_page_escapes_names_and_keeps_label_precision(cli, settings, qm9_sample, parse_page, tmp_path):
    target = r"$\bad{<u>"
    unit = "<i>$_$ 摩\x01"
    molecules = qm9_sample.take(np.arange(120))
    molecules = replace(
        molecules,
        ids=np.array([f"<script>{index}&amp;" for index in range(120)], object),
        labels={target: Label(molecules.labels["homo"].values - 10_000, unit)},
    )
    cache.write(tmp_path / "special.h5", molecules)
    api.train("special", **settings | {"labeled": "special.h5", "head": "point", "pooling": "mean"})
    with matplotlib.rc_context({"text.usetex": True}):  # common in users' matplotlibrc
        cli("evaluate", "special", "--report", "out.html")
    page = parse_page(tmp_path / "out.html")
    assert not page.tags & {"script", "i", "u"} and f"Predicting {target}" in page.text
    assert rf"true {target} (<i>$_$ 摩\x01)" in page.get_plot_texts("Parity")
    name, _, _, displayed, *_ = page.cards["worst"][0]
    assert parse_number(displayed) == pytest.approx(molecules.labels[target].values[molecules.ids == name][0], abs=0.01)
    assert "point head gives no epistemic" in page.text and not page.get_plot_texts(
        "Error against epistemic uncertainty"
    )
    assert "All have the same weight" in page.text and not page.get_plot_texts("Spread of the weights")


def test_page_of_cross_validated_run_shows_baselines_and_xtb_use(
    cli, make_settings, parse_page, tmp_path, clear_encoder_cache
):
    api.train("auto", **make_settings("auto", unlabeled=None, label_fraction=0.3))
    cli("evaluate", "auto", "--report", "stack.html")
    cli("evaluate", "auto", "--report", "student.html", "--network-only")
    stack = parse_page(tmp_path / "stack.html")
    student = parse_page(tmp_path / "student.html")
    maes = json.loads((tmp_path / "auto/config.json").read_text())["record"]["cross_validation_mae"]
    for title, key in {"A constant": "constant", "on xTB": "linear_xtb", "The teacher networks": "networks"}.items():
        assert f"{title} {maes[key]:#.3g}" in stack.text
    assert f"The stack predicts by default {maes['stack']:#.3g}" in stack.text and "Validation MAE" not in stack.text
    assert "36 labels for training and cross-validation" in stack.text and "each molecule's xTB values" in stack.text
    assert "the kernel model" in stack.text.lower() and "have no epistemic uncertainty" in stack.text
    assert "These predictions needed none" in student.text and "predictions stand in for its own" in student.text
    assert {"warm start", "teachers"} <= set(stack.get_plot_texts("Validation error")) - {"labels"}
    assert {"labels", "episodes"} <= set(stack.get_plot_texts("Training loss"))


def test_page_of_run_without_kernel_model_or_baselines(cli, parse_page, tmp_path):
    cli("evaluate", Path(__file__).parents[1] / "storage/stored/format-1/auto", "--report", "out.html")
    page = parse_page(tmp_path / "out.html")
    assert "2 teacher networks predicted, with a linear correction" in page.text
    assert "Against simpler models" not in page.text
