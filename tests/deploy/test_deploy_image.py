"""What the image is built from."""

from importlib import metadata

from fedpriv.deploy import image
from fedpriv.docker.needs import needs_of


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


def test_the_same_code_gives_the_same_wheel_at_another_time(tmp_path, monkeypatch):
    image.write_image(tmp_path / "first", {})
    monkeypatch.setattr("time.time", lambda: 10**9)
    image.write_image(tmp_path / "second", {})
    first, second = (wheel.read_bytes() for wheel in tmp_path.glob("*/wheels/*"))
    assert first == second
