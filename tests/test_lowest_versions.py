"""The product works with the lowest version that `pyproject.toml` allows of each dependency."""

import json
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = {name: own for name, own in PROJECT["optional-dependencies"].items() if name != "dev"}
REQUIREMENTS = [Requirement(r) for own in (PROJECT["dependencies"], *EXTRAS.values()) for r in own]

# A file, or how the name of one of its tests begins, with the dependencies that it is there for.
TESTS = {
    "attacks/test_inversion.py::test_matching_is": "scipy",
    "cli/test_cli.py": "typer rich",
    "clients/test_kernels.py": "torch numpy threadpoolctl",
    "crypto/test_point_functions.py": "cryptography scipy",
    "data/test_data.py": "httpx platformdirs",
    "data/test_formats.py": "scikit-learn",
    "data/test_hugging_face.py": "datasets",
    "data/test_images.py": "pillow",
    "data/test_table_files.py": "chardet clevercsv openpyxl pandas pyarrow",
    "deploy/test_deploy_project.py::test_no_secret_is": "cryptography pyyaml",
    "engine/test_state_store.py": "msgpack psutil safetensors",
    "experiment/test_experiment.py": "pydantic",
    "forgetting/test_newton.py": "scipy",
    "models/test_hugging_face_models.py": "peft tokenizers transformers",
    "privacy/test_accountant.py::test_reference_epsilons": "dp-accounting",
    "releases/test_onnx_file.py": "onnx onnxruntime onnxscript",
    "runs/test_run_folder.py": "filelock jinja2 matplotlib tomli-w",
    "simulation/test_ray.py::test_a_callers_ray": "flwr",
    "simulation/test_backend_choice.py": "joblib",
    "tracking/test_tracking.py::test_both_get_the_curves": "mlflow-skinny tensorboardx",
}


def chosen_tests():
    for file, _, start in (test.partition("::") for test in TESTS):
        path = ROOT / "tests" / file
        names = re.findall(rf"^def ({start}\w*)", path.read_text(encoding="utf-8"), re.MULTILINE)
        yield f"{path}::{names[0]}" if start else str(path)


def lower_bounds():
    return {
        canonicalize_name(requirement.name): Version(bound.version)
        for requirement in REQUIREMENTS
        for bound in requirement.specifier
        if bound.operator == ">="
    }


def test_every_dependency_has_a_lower_bound_and_a_test_that_uses_it():
    names = {canonicalize_name(requirement.name) for requirement in REQUIREMENTS}
    assert set(lower_bounds()) == names == set(" ".join(TESTS.values()).split())
    assert len(set(chosen_tests())) == len(TESTS)


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="old wheels need the oldest Python")
def test_the_lowest_versions_pass_the_tests_that_use_them(tmp_path):
    # Flower brings uv along.
    uv, python = (sys.executable, "-m", "uv"), tmp_path / "venv/bin/python"
    output_of(*uv, "venv", "--python", sys.executable, "venv")
    install = (*uv, "pip", "install", "--python", python, "--only-binary", ":all:")
    if subprocess.run([*install, "pytest", "hypothesis"], capture_output=True).returncode:
        pytest.skip("needs a package index, or uv's cache of one")
    # Building in a copy keeps setuptools' leftovers out of the checkout.
    source = shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "*cache*"))
    extras = [f"--extra={name}" for name in EXTRAS]
    output_of(*install, "--resolution=lowest-direct", "-r", ROOT / "pyproject.toml", *extras)
    output_of(*install, "tensorboard")
    output_of(*uv, "pip", "install", "--python", python, "--no-deps", f"./{source}")

    # A bound that no installation can reach is never tested, so each must be met exactly.
    listing = json.loads(output_of(*uv, "pip", "list", "--python", python, "--format=json"))
    installed = {canonicalize_name(own["name"]): Version(own["version"]) for own in listing}
    assert {name: installed[name] for name in lower_bounds()} == lower_bounds()

    report = output_of(python, "-m", "pytest", "-rs", "-p", "no:cacheprovider", *chosen_tests())
    assert "could not import" not in report
