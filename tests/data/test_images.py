"""Images from folders, from the published archives, and from Hugging Face data sets."""

import gzip
import hashlib
import io
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from visits import experiment_for, population_of, saved, source_of

import fedpriv
from fedpriv import InputError
from fedpriv.data.images import named
from fedpriv.data.images.archives import Cifar10

RANDOM = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), dtype=np.uint8)


def picture(colour, size=(6, 4), mode="RGB"):
    return Image.new("RGB", size, colour).convert(mode)


def folder_of(root, count=5, **options):
    for colour in ("blue", "red"):
        Path(root, colour).mkdir(parents=True)
        for number in range(count):
            picture(colour, **options).save(Path(root, colour, f"{number}.PNG"))
    return str(root)


def test_a_folder_for_each_class_trains_and_predicts():
    saved("notes", f"{folder_of('pictures')}/red/notes.txt")
    run = fedpriv.run(experiment_for(path="pictures", clients=2))
    data = run.summary["data"]
    assert (data["input_shape"], data["class_names"]) == ([3, 4, 6], ["blue", "red"])
    assert any("notes.txt" in warning for warning in run.summary["warnings"])
    predicted = run.predict(folder_of("new", count=1, size=(30, 30)))
    assert predicted[["file", "prediction"]].to_numpy().tolist() == [
        ["blue/0.PNG", "blue"],
        ["red/0.PNG", "red"],
    ]


def test_sites_and_a_test_side_are_read_from_the_folders():
    folder_of("all/train/east", count=2)
    folder_of("all/train/west", count=2, mode="L")
    folder_of("all/test", count=1)
    data = population_of(path="all").data
    assert (data.client_names, data.owners.tolist()) == (
        ("east", "west"),
        [0] * 4 + [1] * 4 + [-1] * 2,
    )
    assert data.inputs[0, :, 0, 0].tolist() == [0, 0, 1]


def test_grey_deep_and_turned_images_join_the_others():
    folder_of("pictures", count=1)
    Image.fromarray(np.full((4, 6), 65_535 // 5, dtype=np.uint16)).save("pictures/blue/deep.png")
    turned = Image.Exif()
    turned[274] = 6
    picture("white", size=(4, 6), mode="L").save("pictures/red/turned.jpg", exif=turned)
    declared = {
        "size": [4, 6],
        "colour": True,
        "columns": {"label": {"categories": ["red", "blue"]}},
    }
    data = source_of(name="image-folder", **declared).read_part(Path("pictures"))
    np.testing.assert_allclose(data.inputs[[2, 3], :, 0, 0], [[0.2] * 3, [1] * 3])
    assert data.labels.tolist() == [1, 0, 1, 0]
    assert population_of(path="pictures").data.input_shape == (3, 4, 6)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("red/large.png", picture("red", (9, 9)), r"Set data\.size"),
        ("red/broken.png", None, "broken.png cannot be read as an image"),
        ("stray.png", picture("red"), "all as CLASS/image"),
        ("a/" * 9 + "deep.png", picture("red"), "8 folders deep, the limit"),
    ],
)
def test_an_image_that_does_not_fit_is_named(name, content, message):
    path = saved("no image", f"{folder_of('pictures')}/{name}")
    if content:
        content.save(path)
    with pytest.raises(InputError, match=message):
        _ = population_of(path="pictures").data


def cifar_files():
    records = np.hstack([np.arange(12, dtype=np.uint8)[:, None] % 10, RANDOM.reshape(12, -1)])
    names = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
    return {
        f"cifar-10-batches-bin/{name}": records[2 * n : 2 * n + 2].tobytes()
        for n, name in enumerate(names)
    }


def cifar_archive(path):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in reversed(cifar_files().items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def test_cifar_10_is_read_from_its_archive_or_its_folder():
    for name, content in cifar_files().items():
        saved(content, name)
    for path in (".", "cifar-10-batches-bin", cifar_archive("cifar.tar.gz")):
        data = population_of(name="cifar-10", path=path).data
        np.testing.assert_allclose(data.inputs, RANDOM / 255, atol=1e-7)
        assert (data.train_count, data.labels.tolist()) == (10, [*range(10), 0, 1])
    run = fedpriv.run(
        experiment_for(name="cifar-10", path=".", clients=2)
        | {"rounds": 1, "model": {"name": "cnn"}}
    )
    assert run.summary["data"]["class_names"][0] == "airplane"
    saved(b"short", "cifar-10-batches-bin/data_batch_3.bin")
    with pytest.raises(InputError, match=r"data_batch_3\.bin .* damaged"):
        _ = population_of(name="cifar-10", path=".").data


def test_an_archive_is_downloaded_once_and_only_with_the_right_checksum(monkeypatch, caplog):
    digest = hashlib.sha256(Path(cifar_archive("cifar.tar.gz")).read_bytes()).hexdigest()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=".")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(Cifar10, "url", f"http://127.0.0.1:{server.server_port}/cifar.tar.gz")
        with pytest.raises(InputError, match=f"checksum is {digest}"):
            _ = population_of(name="cifar-10").data
        monkeypatch.setattr(Cifar10, "checksum", digest)
        first = population_of(name="cifar-10").data
        server.shutdown()
    assert population_of(name="cifar-10").data.sha256 == first.sha256
    assert caplog.text.count("Downloading cifar-10") == 2


def test_emnist_is_turned_upright_and_its_letters_count_from_zero():
    stored = RANDOM[:2, 0, :28, :28]
    with zipfile.ZipFile("gzip.zip", "w") as archive:
        for side in ("train", "test"):
            for kind, values in (("images-idx3", stored), ("labels-idx1", np.uint8([1, 26]))):
                name = f"gzip/emnist-letters-{side}-{kind}-ubyte.gz"
                archive.writestr(name, gzip.compress(named.encode(values)))
        archive.extractall()
    for path in ("gzip.zip", "."):
        data = population_of(name="emnist", subset="letters", path=path).data
        np.testing.assert_allclose(data.inputs[:2, 0], stored.swapaxes(1, 2) / 255, atol=1e-7)
        assert [data.class_names[label] for label in data.labels] == list("AZAZ")
    with pytest.raises(InputError, match="lacks emnist-balanced-train"):
        _ = population_of(name="emnist", path="gzip.zip").data


def test_one_sites_images_are_encoded_as_the_whole_sets_are(small_data):
    source = source_of(name="fashion-mnist", path=str(small_data), features="normalised")
    whole = population_of(**source.table(), name="fashion-mnist").data
    images = named.read(small_data, "train-images-idx3-ubyte")
    np.savez("site.npz", images=images[:7], labels=whole.labels[:7])
    part, test = source.read_part(Path("site.npz")), source.read_part(small_data, test=True)
    np.testing.assert_array_equal(part.inputs, whole.inputs[:7])
    np.testing.assert_array_equal(test.inputs[test.test_rows], whole.inputs[whole.test_rows])
    assert source.read_part(None).inputs.shape == (0, 1, 28, 28)
