import pytest
from containers import Engine, bases

from fedpriv.deploy import image
from fedpriv.runs import runner


@pytest.fixture(autouse=True)
def _no_report(monkeypatch, request):
    """Its plots take longer than a small run."""
    if "with_report" not in request.fixturenames:
        monkeypatch.setattr(runner, "render_page", lambda *_: "report")


@pytest.fixture
def with_report():
    """For a test that reads `report.html`."""


@pytest.fixture
def without_image(monkeypatch):
    """Packing the wheels is most of the time that it takes to write a deployment."""
    monkeypatch.setattr(image, "write_image", lambda *_: None)


@pytest.fixture
def engine(monkeypatch):
    """A real Docker engine. Without one the test skips."""
    for variable, value in bases().items():
        monkeypatch.setenv(variable, value)
    with Engine() as made:
        yield made
