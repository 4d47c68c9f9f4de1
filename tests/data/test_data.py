import gzip
import hashlib
import shutil
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from fedpriv import InputError
from fedpriv.data import files
from fedpriv.data.images.named import FILES, FashionMnist, FashionMnist12k, Mnist
from fedpriv.data.preprocessing import to_features
from support import write_idx

DEBIAN_COPY = Path("/usr/share/datasets/fashion-mnist")


def test_the_bundled_set_has_1000_and_200_images_of_each_class():
    data = FashionMnist12k().read(None, "pixels")
    assert data.inputs.shape == (12_000, 1, 28, 28)
    assert (data.inputs.min(), data.inputs.max()) == (0, 1)
    assert np.bincount(data.labels[data.train_rows]).tolist() == [1000] * 10
    assert np.bincount(data.labels[data.test_rows]).tolist() == [200] * 10


@pytest.mark.skipif(not DEBIAN_COPY.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_bundled_set_is_cut_from_the_published_one():
    full, cut = FashionMnist().read(DEBIAN_COPY, "pixels"), FashionMnist12k().read(None, "pixels")
    assert (full.train_count, len(full.test_rows), full.warnings) == (60_000, 10_000, ())
    for rows, count in (("train_rows", 1000), ("test_rows", 200)):
        sandals = [
            data.inputs[getattr(data, rows)][data.labels[getattr(data, rows)] == 5]
            for data in (full, cut)
        ]
        assert np.array_equal(sandals[0][:count], sandals[1])


def test_normalised_features_use_nothing_but_the_image():
    images = np.array([[[0, 10], [20, 50]], [[7, 7], [7, 7]]], dtype=np.uint8)
    features = to_features(images, "normalised").reshape(2, 4)
    centred = np.array([-20, -10, 0, 30])
    assert features[0] == pytest.approx(10 * centred / np.linalg.norm(centred))
    assert features[1].tolist() == [0] * 4
    assert to_features(images, "standardised")[0].ravel() == pytest.approx(centred / centred.std())


@pytest.mark.parametrize("spelling", ["{}", "raw/{}.gz", "dotted"])
def test_files_are_found_as_mirrors_and_unpackers_leave_them(small_data, tmp_path, spelling):
    for name in FILES:
        path = tmp_path / (
            name.replace("-idx", ".idx") if spelling == "dotted" else spelling.format(name)
        )
        path.parent.mkdir(exist_ok=True)
        packed = (small_data / f"{name}.gz").read_bytes()
        path.write_bytes(packed if path.suffix == ".gz" else gzip.decompress(packed))
    found, clean = Mnist().read(tmp_path, "pixels"), Mnist().read(small_data, "pixels")
    assert np.array_equal(found.inputs, clean.inputs)
    assert found.sha256 == clean.sha256
    assert "not the published mnist" in found.warnings[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "holds neither train-labels"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "cannot be read"),
        (lambda path: path.write_bytes(b"<html>Not found</html>"), "cannot be read"),
        (lambda path: path.write_bytes(gzip.compress(b"label\n1\n2\n")), "not an idx file"),
        (lambda path: path.write_bytes(gzip.compress(b"\0\0\x08\x01\xff\xff\xff\xff")), "damaged"),
        (lambda path: write_idx(path, [1] * 299), "300 images, but .* 299 labels"),
        (lambda path: write_idx(path, [12] * 300), "the label 12"),
    ],
)
def test_a_damaged_file_is_named(small_data, tmp_path, damage, message):
    folder = shutil.copytree(small_data, tmp_path / "data")
    damage(folder / "train-labels-idx1-ubyte.gz")
    with pytest.raises(InputError, match=message):
        Mnist().read(folder, "pixels")


def test_a_file_past_the_limit_is_refused(small_data, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", 1000)
    with pytest.raises(InputError, match="limit"):
        Mnist().read(small_data, "pixels")


@pytest.fixture
def mirror(small_data, tmp_path, monkeypatch):
    """Serves a small set on loopback as if it were MNIST. Yields its folder and the requests."""
    folder, requests = shutil.copytree(small_data, tmp_path / "mirror"), []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

        def do_GET(self):
            if not self.path.startswith("/moved/"):
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", self.path.removeprefix("/moved"))
            return self.end_headers()

    contents = (files.read_content(folder / f"{name}.gz") for name in FILES)
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(Mnist, "url", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(
            Mnist, "checksums", tuple(hashlib.sha256(c).hexdigest() for c in contents)
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, requests
        server.shutdown()


def test_a_download_is_announced_and_happens_once(mirror, caplog):
    _, requests = mirror
    for _ in range(2):
        data = Mnist().read(None, "pixels")
    assert (data.train_count, data.warnings, len(requests)) == (300, (), 4)
    assert [record.getMessage().split(" from ")[0] for record in caplog.records] == [
        "Downloading mnist"
    ]


def test_a_download_follows_a_redirect(mirror, monkeypatch):
    monkeypatch.setattr(Mnist, "url", f"{Mnist.url}moved/")
    assert Mnist().read(None, "pixels").train_count == 300


def test_a_mirror_that_is_down_is_explained(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(Mnist, "url", f"http://127.0.0.1:{closed.getsockname()[1]}/")
        with pytest.raises(InputError, match=r"could not be downloaded.*Set data\.path"):
            Mnist().read(None, "pixels")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda path: write_idx(path, [0] * 300), "checksum"), (Path.unlink, "404")],
)
def test_a_bad_download_is_not_kept(mirror, tmp_path, damage, cause):
    damage(mirror[0] / f"{FILES[1]}.gz")
    with pytest.raises(InputError, match=f"{cause}.*Set data.path"):
        Mnist().read(None, "pixels")
    assert [path.name for path in (tmp_path / "cache/mnist").iterdir()] == [f"{FILES[0]}.gz"]


def test_a_cached_file_that_changed_is_refused(mirror, tmp_path):
    Mnist().read(None, "pixels")
    write_idx(tmp_path / f"cache/mnist/{FILES[1]}.gz", [0] * 300)
    with pytest.raises(InputError, match="fails its checksum"):
        Mnist().read(None, "pixels")
