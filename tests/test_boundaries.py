"""The layout is the trust boundary: imports keep to it, and to docs/concepts/architecture.md."""

import re
import tomllib

import pytest
from imports import PACKAGES, imports_in, modules_of_the_product

from support import ROOT

MODULES = modules_of_the_product()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PAGE = (ROOT / "docs/concepts/architecture.md").read_text(encoding="utf-8")
# What the page's tables list in their first column, in order.
LISTED = [
    path
    for cell in re.findall(r"^\| (`.*?`) \|", PAGE, re.M)
    for path in re.findall("`(.+?)`", cell)
]
LAYERS = [
    path.removeprefix("fedpriv/").removesuffix("/").removesuffix(".py")
    for path in LISTED
    if re.fullmatch(r"fedpriv/.+", path)
]
# An experiment holds a strategy and a client half, whose interfaces need the engine's Grids.
NAMED_AS_TYPES = {"experiment": ("fedpriv.engine.strategy.", "fedpriv.engine.client_half.")}

MATHS = (
    *(f"fedpriv.{layer}." for layer in LAYERS[: LAYERS.index("engine")]),
    *(f"fedpriv.strategies.{name}" for name in ("operators", "rules", "server_optimizers")),
    *(f"fedpriv.clients.{name}" for name in ("local_sgd", "randomizers", "encoders", "poisoners")),
)
FREE_OF_TORCH = ("fedpriv.privacy.", "fedpriv.crypto.", "fedpriv.robustness.", "fedpriv.guard.")


def with_line(module, line):
    """Returns the product's imports as they would be with one more."""
    return MODULES | {module: [*MODULES[module], *imports_in(line, module.rpartition(".")[0])]}


def layer_of(name):
    """The plugins' folders come above the core, and `fedpriv` itself is in no layer."""
    package, layer, *_ = [*name.split("."), ""]
    return layer if package == "fedpriv" and layer in (*LAYERS, *PACKAGES) else None


def out_of_order(modules):
    heights = {layer: place for place, layer in enumerate(LAYERS)}
    heights |= {"strategies": len(LAYERS), "clients": len(LAYERS)}
    return [
        f"{module} imports {name}"
        for module, imports in modules.items()
        for name, is_for_types_only in imports
        if (own := layer_of(module)) and (other := layer_of(name)) and own != other
        if heights[other] >= heights[own]
        if not (is_for_types_only and name.startswith(NAMED_AS_TYPES.get(own, ())))
    ]


def libraries_behind(starts, modules):
    """Returns each library that those modules come to import, with one module that does."""
    waiting = [module for module in modules if f"{module}.".startswith(starts)]
    seen, libraries = set(waiting), {}
    for module in waiting:
        for name in (found.name for found in modules[module] if not found.is_for_types_only):
            libraries[name.partition(".")[0]] = module
            further = {name, name.rpartition(".")[0]}.intersection(modules) - seen
            seen |= further
            waiting += further
    return libraries


def strategies_named_in(text):
    names = PROJECT["project"]["entry-points"]["fedpriv.strategy"]
    words = {re.sub("^(flower|private|priv)-|-", "", name) for name in names}
    return re.findall("|".join(words), re.sub("[-_]", "", text.lower()))


def test_each_part_imports_only_from_the_layers_below_it():
    assert out_of_order(MODULES) == []


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("fedpriv.privacy.claims", "from fedpriv.engine import wire"),
        ("fedpriv.privacy.claims", "def late():\n    from ..runs import folder"),
        ("fedpriv.experiment.schema", "from fedpriv.engine.strategy import Strategy"),
        (
            "fedpriv.data.dataset",
            "if TYPE_CHECKING:\n    from fedpriv.engine.strategy import Facts",
        ),
        ("fedpriv.cli.app", "from fedpriv import strategies"),
        ("fedpriv.strategies.fedavg", "import fedpriv.clients.local_sgd"),
        ("fedpriv.clients.local_sgd", "from ..strategies import rules"),
    ],
)
def test_an_import_from_above_or_across_is_noticed(module, line):
    assert set(out_of_order(with_line(module, line))) > set(out_of_order(MODULES))


def test_the_maths_needs_neither_flower_nor_ray_however_indirectly():
    assert all(any(f"{module}.".startswith(start) for module in MODULES) for start in MATHS)
    found = libraries_behind(MATHS, MODULES)
    assert "numpy" in found
    assert [(name, found[name]) for name in ("flwr", "ray") if name in found] == []
    assert libraries_behind(FREE_OF_TORCH, MODULES).get("torch") is None


def test_an_indirect_import_of_flower_is_noticed():
    broken = with_line("fedpriv.strategies.operators", "from fedpriv.engine import wire")
    assert "flwr" in libraries_behind(MATHS, broken)


def test_code_for_devices_imports_neither_flower_nor_ray_itself():
    own = (module for module in MODULES if module.startswith("fedpriv.clients."))
    assert {"flwr", "ray"}.isdisjoint(i.name.partition(".")[0] for m in own for i in MODULES[m])


def test_one_module_of_the_engine_and_one_of_the_deployment_touch_flowers_internals():
    public = ("flwr.app.", "flwr.clientapp.", "flwr.serverapp.")
    touching = {
        module
        for module, imports in MODULES.items()
        for name, _ in imports
        if name.startswith("flwr") and not name.startswith(public)
    }
    assert touching == {"fedpriv.engine.wire", "fedpriv.deploy.flower_runtime"}


def test_no_module_imports_anothers_private_name():
    names = (name for imports in MODULES.values() for name, _ in imports)
    assert [name for name in names if re.match(r"fedpriv\..*\b_[^_]", name)] == []


def test_the_core_names_no_strategy_but_the_default_and_that_once():
    sources = (path for path in (ROOT / "fedpriv").rglob("*") if path.suffix in (".py", ".jinja"))
    named = {
        path.relative_to(ROOT).as_posix(): found
        for path in sources
        if (found := strategies_named_in(path.read_text(encoding="utf-8")))
    }
    assert named == {"fedpriv/experiment/sections.py": ["fedavg"]}


def test_a_strategys_name_is_noticed_however_it_is_spelt():
    assert len(strategies_named_in("# As in FedRep, SecEmb, Multi-Krum and jl_classifier")) == 4


def test_the_architecture_page_lists_just_the_folders_that_exist():
    in_the_core = {
        path.relative_to(ROOT).as_posix() + "/" * path.is_dir()
        for path in (ROOT / "fedpriv").glob("[!_]*")
        if path.suffix == ".py" or (path / "__init__.py").exists()
    }
    marks = (*ROOT.glob("*/*.py"), *ROOT.glob("*/*.ipynb"), *ROOT.glob("*/start.md"))
    at_the_top = {f"{path.parent.name}/" for path in marks}
    assert sorted(LISTED) == sorted(in_the_core | at_the_top)


def test_each_module_that_the_architecture_page_names_exists():
    named = set(re.findall(r"`([\w/*]+\.py)`", PAGE))
    folders = [ROOT, ROOT / "fedpriv", *(ROOT / "fedpriv" / layer for layer in LAYERS)]
    assert "engine/federation.py" in named
    assert {name for name in named if not any(any(at.glob(name)) for at in folders)} == set()
