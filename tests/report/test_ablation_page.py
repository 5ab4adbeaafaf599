import json


def format_options(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def test_ablation_page_matches_json_and_quotes_paper(cli, settings, parse_page, tmp_path):
    result = cli(
        "ablate", "--drop", "uncertainty", "--seeds", 2, "--seed", 5, "--json", "-o", "ab", *format_options(settings)
    )
    page = parse_page(tmp_path / "ab" / "report.html")
    assert "report.html" in result.stderr
    for variant in json.loads(result.stdout)["arms"].values():
        assert f"{variant['mae']:.4f} ± {variant['mae_std']:.4f}" in page.text
    assert "0.0477" in page.text and "− uncertainty" in page.get_plot_texts("The paper's Table 5")
    assert {"full", "− uncertainty", "mean ± std", "one seed"} <= set(page.get_plot_texts("Measured here"))
    assert {"full", "uncertainty"} <= set(page.get_plot_texts("Learning curves of the arms"))
    assert "Run full-seed5" in page.text and page.get_plot_texts("Parity")


def test_ablation_page_with_one_seed_and_no_paper_values(cli, settings, parse_page, tmp_path):
    cli("ablate", "--drop", "uniform", "--seeds", 1, "--target", "gap", "-o", "ab", *format_options(settings))
    page = parse_page(tmp_path / "ab" / "report.html")
    assert "One seed gives no error bars" in page.text and "±" not in page.text
    assert page.get_plot_texts("Measured here") and not page.get_plot_texts("The paper's Table 5")
