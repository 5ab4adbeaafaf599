"""Discovery of the installed backbones. A faulty plug-in does not affect the others."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points

import pluggy

from pseudosig_cli.backbone import spec as hookspecs
from pseudosig_cli.backbone.spec import API_VERSION, ENTRY_POINT_GROUP, Backbone, BackboneConfig, BackboneSpec
from pseudosig_cli.errors import PseudosigError

STATUS_OK = "ok"
BUILT_IN_PACKAGE = "pseudosig"


@dataclass(frozen=True)
class Plugin:
    name: str
    package: str
    version: str
    status: str  # STATUS_OK, or the reason that the backbone is unusable
    spec: BackboneSpec | None = None  # None if unusable


@cache
def discover_plugins() -> tuple[Plugin, ...]:
    """Load every installed backbone, once per process. In a name conflict, only a built-in one stays usable."""
    plugins = [plugin for entry_point in entry_points(group=ENTRY_POINT_GROUP) for plugin in _load_plugins(entry_point)]

    def resolve_conflict(plugin: Plugin) -> Plugin:
        packages = [
            other.package for other in plugins if other is not plugin and other.name == plugin.name and other.spec
        ]
        if plugin.spec and packages and plugin.package != BUILT_IN_PACKAGE:
            return replace(plugin, status=f"duplicate: {', '.join(packages)} also provides it", spec=None)
        return plugin

    return tuple(sorted(map(resolve_conflict, plugins), key=lambda plugin: (plugin.name, plugin.package)))


def find_backbone(name: str) -> tuple[Plugin, BackboneSpec]:
    plugins = discover_plugins()
    matches = [plugin for plugin in plugins if plugin.name == name]
    for plugin in matches:
        if plugin.spec:
            return plugin, _translate_import_errors(plugin.spec, plugin.package)
    if matches:
        raise PseudosigError(
            f"Backbone {name!r} from package {matches[0].package} cannot be used ({matches[0].status}). "
            "Upgrade or remove that package."
        )
    usable_names = ", ".join(plugin.name for plugin in plugins if plugin.spec)
    # The backbone names of a package that failed to load are unknown, so it may be the one that provides `name`.
    unusable_packages = ", ".join(sorted({plugin.package for plugin in plugins if not plugin.spec}))
    hint = f" Packages with unusable plug-ins: {unusable_packages}." if unusable_packages else ""
    raise PseudosigError(f"Unknown backbone {name!r}. Installed: {usable_names}.{hint} See `pseudosig backbones`.")


def _load_plugins(entry_point: EntryPoint) -> list[Plugin]:
    package = entry_point.dist.name if entry_point.dist else ""
    version = entry_point.dist.version if entry_point.dist else ""
    # One manager per entry point: a shared one stops at the first import error, and silently skips duplicate names.
    manager = pluggy.PluginManager(ENTRY_POINT_GROUP)
    manager.add_hookspecs(hookspecs)
    try:
        with redirect_stdout(sys.stderr):  # output printed on import would corrupt a command's JSON
            manager.register(entry_point.load())
            manager.check_pending()
            specs = [spec for hook_result in manager.hook.pseudosig_backbones() for spec in hook_result]
        if not specs or not all(isinstance(spec, BackboneSpec) and isinstance(spec.name, str) for spec in specs):
            raise TypeError("its @hookimpl pseudosig_backbones() must return a list of named BackboneSpec")
    except (Exception, SystemExit) as error:
        return [Plugin(entry_point.name, package, version, f"broken: {type(error).__name__}: {error}")]
    return [_validate_spec(spec, package, version) for spec in specs]


def _validate_spec(spec: BackboneSpec, package: str, version: str) -> Plugin:
    if spec.api_version != API_VERSION:
        return Plugin(spec.name, package, version, f"incompatible: API {spec.api_version}, not {API_VERSION}")
    if not (isinstance(spec.config, type) and issubclass(spec.config, BackboneConfig)):
        return Plugin(spec.name, package, version, "broken: its config must be a subclass of BackboneConfig")
    return Plugin(spec.name, package, version, STATUS_OK, spec)


def _translate_import_errors(spec: BackboneSpec, package: str) -> BackboneSpec:
    """Wrap `spec.build`, where plug-ins import their large dependencies, to report a missing one."""

    def build_backbone(config: BackboneConfig) -> Backbone:
        try:
            return spec.build(config)
        except ImportError as error:
            raise PseudosigError(
                f"Backbone {spec.name!r} from package {package} lacks a dependency ({error}). "
                "Install the dependency, or reinstall the package."
            ) from error

    return replace(spec, build=build_backbone)
