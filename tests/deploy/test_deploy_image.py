"""What the image is built from."""

import tomllib
import zipfile
from importlib import metadata

from fedpriv.deploy import image
from fedpriv.docker.needs import needs_of
from support import ROOT


def distribution(folder, name, *requires):
    info = folder / f"{name}.dist-info"
    info.mkdir()
    lines = [f"Name: {name}", *(f"Requires-Dist: {line}" for line in requires)]
    (info / "METADATA").write_text("\n".join(lines))
    return metadata.Distribution.at(info)


def test_pip_is_asked_for_no_plugin_no_extra_and_no_ray(tmp_path):
    found = [
        distribution(tmp_path, "fedpriv", "torch<3", "flwr", "flwr[simulation]", "extra-data"),
        distribution(tmp_path, "Flat_Net", "fedpriv>=0.1", 'ruff; extra == "dev"', "torch<3"),
        distribution(tmp_path, "round.net", "flat-net[all]", 'flat-netting; os_name == "posix"'),
    ]
    assert needs_of(found) == ["extra-data", 'flat-netting; os_name == "posix"', "flwr", "torch<3"]


def test_the_wheel_has_every_package_of_a_built_one(tmp_path):
    built = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    image.write_image(tmp_path, {})
    with zipfile.ZipFile(next(tmp_path.glob("wheels/*"))) as wheel:
        modules = [name for name in wheel.namelist() if name.endswith(".py")]
    assert {name.rpartition("/")[0].replace("/", ".") for name in modules} >= set(built)


def test_the_same_code_gives_the_same_wheel_at_another_time(tmp_path, monkeypatch):
    image.write_image(tmp_path / "first", {})
    monkeypatch.setattr("time.time", lambda: 10**9)
    image.write_image(tmp_path / "second", {})
    first, second = (wheel.read_bytes() for wheel in tmp_path.glob("*/wheels/*"))
    assert first == second


def test_another_versions_wheel_is_replaced_and_this_ones_is_left_alone(tmp_path):
    (wheels := tmp_path / "wheels").mkdir()
    for name in ("fedpriv-0.1.0-py3-none-any.whl", "fedpriv_plugin-1-py3-none-any.whl"):
        (wheels / name).touch()
    image.renew(tmp_path)
    assert sorted(path.name.removesuffix("-py3-none-any.whl") for path in wheels.iterdir()) == [
        f"fedpriv-{metadata.version('fedpriv')}",
        "fedpriv_plugin-1",
    ]
    (tmp_path / "Dockerfile").write_text("the user's own")
    image.renew(tmp_path)
    assert (tmp_path / "Dockerfile").read_text() == "the user's own"
