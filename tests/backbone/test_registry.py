import sys

import pytest

from pseudosig_cli.backbone import PseudosigError, registry

BUILT_IN = {"dimenetpp", "painn", "schnet", "visnet"}


def make_plugin_source(name, config="BackboneConfig", build="Backbone", api=1, hook="pseudosig_backbones"):
    return (
        "from pseudosig_cli.backbone import *\n"
        f"@hookimpl\ndef {hook}(): return [BackboneSpec({name!r}, {config}, {build}, api_version={api})]\n"
    )


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """Put a package on sys.path as pip would, with an entry point of the package's name."""
    modules = []

    def write_package(package, source):
        modules.append(module := f"plugin_{package}")
        info = tmp_path / package / f"{package}-1.2.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[pseudosig]\n{package} = {module}\n")
        (info.parent / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)
        registry.discover_plugins.cache_clear()

    yield write_package
    registry.discover_plugins.cache_clear()
    for module in modules:
        sys.modules.pop(module, None)


def get_usable_names():
    return {plugin.name for plugin in registry.discover_plugins() if plugin.status == registry.STATUS_OK}


def test_find_backbone_reports_package_and_version(install_package):
    install_package("acme", make_plugin_source("custom"))
    plugin, spec = registry.find_backbone("custom")
    assert (plugin.package, plugin.version, spec.name) == ("acme", "1.2", "custom")


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("import not_installed_anywhere", "broken: ModuleNotFoundError: No module named 'not_installed_anywhere'"),
        ("def (", "broken: SyntaxError"),
        ("raise SystemExit('no license')", "broken: SystemExit: no license"),
        ("", "must return a list"),
        (make_plugin_source("faulty", hook="pseudosig_backbone"), "unknown hook 'pseudosig_backbone'"),
        (make_plugin_source("faulty", build="1 / 0"), "broken: ZeroDivisionError"),
        (make_plugin_source("faulty", config="dict"), "subclass of BackboneConfig"),
        (make_plugin_source(None), "named BackboneSpec"),
        (make_plugin_source("faulty", api=2), "incompatible: API 2, not 1"),
    ],
)
def test_faulty_plugin_is_reported_and_isolated(install_package, source, status):
    install_package("earlier", make_plugin_source("earlier"))
    install_package("faulty", source)
    install_package("later", make_plugin_source("later"))
    assert get_usable_names() >= BUILT_IN | {"earlier", "later"}
    with pytest.raises(PseudosigError, match="'faulty' from package faulty cannot be used") as raised:
        registry.find_backbone("faulty")
    assert status in str(raised.value)


def test_name_conflict_disables_both_plugins(install_package):
    install_package("acme", make_plugin_source("custom"))
    install_package("zenith", make_plugin_source("custom"))
    assert get_usable_names() >= BUILT_IN
    with pytest.raises(PseudosigError, match=r"package acme .*duplicate: zenith also provides it"):
        registry.find_backbone("custom")


def test_built_in_wins_name_conflict(install_package):
    install_package("acme", make_plugin_source("schnet"))
    assert registry.find_backbone("schnet")[0].package == "pseudosig"
    assert [plugin.status for plugin in registry.discover_plugins() if plugin.package == "acme"] == [
        "duplicate: pseudosig also provides it"
    ]


def test_incompatible_plugin_causes_no_name_conflict(install_package):
    install_package("acme", make_plugin_source("custom", api=0))
    install_package("zenith", make_plugin_source("custom"))
    assert registry.find_backbone("custom")[0].package == "zenith"


def test_unknown_name_lists_usable_and_faulty_plugins(install_package):
    install_package("acme", "raise OSError")
    with pytest.raises(
        PseudosigError, match=r"Unknown backbone 'custom'. Installed: .*schnet.*with unusable plug-ins: acme"
    ):
        registry.find_backbone("custom")


def test_missing_build_dependency_names_package(install_package):
    install_package("acme", make_plugin_source("custom", build="lambda config: __import__('not_installed_anywhere')"))
    _, spec = registry.find_backbone("custom")
    with pytest.raises(PseudosigError, match=r"package acme lacks a dependency .*not_installed_anywhere"):
        spec.build(spec.config())


def test_import_output_is_redirected_to_stderr(install_package, capsys):
    install_package("acme", "print('hello')\n" + make_plugin_source("custom"))
    registry.discover_plugins()
    assert tuple(capsys.readouterr()) == ("", "hello\n")


def test_discovery_runs_once_per_process(monkeypatch):
    plugins = registry.discover_plugins()
    monkeypatch.setattr(registry, "entry_points", pytest.fail)
    assert registry.find_backbone("schnet")[0] in plugins
