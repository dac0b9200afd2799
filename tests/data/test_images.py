import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from ortdata import Trainer, layers
from ortdata.data import read_images, rgb_image

PIXELS = np.random.RandomState(0).randint(256, size=(6, 8, 3), dtype=np.uint8)
GREY = PIXELS[..., :1].repeat(3, 2)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, image=PIXELS, **options):
    (path := Path("photos", name)).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def read(size=(6, 8)):
    return read_images("photos", size)[0].image.transpose(1, 2, 0)


def with_palette():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(PIXELS.tobytes())
    return image


def first_is_white():
    return np.where(np.arange(48).reshape(6, 8, 1), PIXELS, 255)


ALPHA = np.where(np.arange(48).reshape(6, 8), 255, 0).astype(np.uint8)
CMYK = Image.frombytes("CMYK", (8, 6), np.dstack([255 - PIXELS, 0 * ALPHA]).tobytes())


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("grey.PNG", GREY[..., 0], {}, GREY),
        ("16-bit.png", GREY[..., 0] * np.uint16(257), {}, GREY),
        ("16-bit.TIF", (GREY[..., 0] * np.uint16(257)).astype(">u2"), {}, GREY),
        ("16-bit.pgm", GREY[..., 0] * np.int32(257), {}, GREY),
        ("floats.tiff", GREY[..., 0] / np.float32(255), {}, GREY),
        ("bits.bmp", GREY[..., 0] > 99, {}, 255 * (GREY > 99)),
        ("palette.Gif", with_palette(), {}, PIXELS),
        ("clear-palette.png", with_palette(), {"transparency": 0}, first_is_white()),
        ("alpha.webp", np.dstack([PIXELS, ALPHA]), {"lossless": True}, first_is_white()),
        ("cmyk.tif", CMYK, {}, PIXELS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_gives_the_same_rgb(name, image, options, expected):
    save(f"a/{name}", image, **options)
    assert_array_equal(read(), expected)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_photo_is_turned_upright(orientation, turns):
    upright, exif = np.kron(PIXELS[:2, :3], np.ones((16, 16, 1), np.uint8)), Image.Exif()
    exif[0x0112] = orientation
    save("a/1.JPG", np.rot90(upright, turns), exif=exif, quality=100, subsampling=0)
    assert_allclose(read((32, 48)).astype(int), upright, atol=3)


def test_an_image_is_scaled_to_cover_the_size_and_keeps_its_centre():
    stripes = np.zeros((20, 100, 3), np.uint8)
    stripes[:, 30:70, 0], stripes[:10, :, 1] = 255, 255
    save("a/wide.png", stripes)
    found = read(4)
    assert (found[..., 0] == 255).all()
    assert found[[0, -1], :, 1].tolist() == [[255] * 4, [0] * 4]


def test_classes_are_the_subfolders_and_strays_are_left_out():
    for name in ("10/a.png", "10/2024/b.JPEG", "007/c.png", "Z/d.png", ".trash/e.png", "Z/.f.png"):
        save(name)
    for name in ("Z/Thumbs.db", "Z/._d.png", "notes/read.txt", "__MACOSX/Z/d.png", "list.csv"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", name).write_bytes(b"no image")
    Path("photos/Z/again").symlink_to("..", target_is_directory=True)
    save("cover.png")
    with pytest.warns(UserWarning, match="Left out.*'cover.png'"):
        photos = read_images("photos", 5, normalize=True)
    assert photos.classes == ["007", "10", "Z"]
    assert photos[:].label.tolist() == [0, 1, 1, 2]
    assert photos[:].image.dtype == np.float32
    assert 0.5 < photos[:].image.max() <= 1
    assert b"_sources" not in (stored := pickle.dumps(photos))
    assert pickle.loads(stored)[:] == photos[:]
    model = layers.sequential([layers.Flatten(), layers.Linear(3)], (3, 5, 5), seed=0)
    batches = photos.shuffle(0).batch(2).supervised("image", "label")
    assert len(Trainer(model, "cross_entropy").fit(batches, 2)["loss"]) == 2


def test_a_cache_notices_an_edited_image():
    for pixels in (PIXELS, GREY):
        save("a/1.png", pixels)
        cached = read_images("photos", (6, 8)).cache("cache")
        assert_array_equal(cached[0].image.transpose(1, 2, 0), pixels)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".gif", ".tif", ".webp", ".bmp"])
@pytest.mark.parametrize("share", [0, 0.02, 0.6])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_broken_image_is_named(suffix, share):
    path = save(f"a/cut{suffix}", np.random.RandomState(0).randint(256, size=(64, 64), dtype="u1"))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(ValueError, match=f"cut{suffix} cannot be decoded"):
        read()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([".a/1.png"], "has no images"),
        (["1.png"], "needs a subfolder for each class"),
        (["train/a/1.png", "Test/a/1.png"], "splits and not classes"),
    ],
)
def test_a_folder_without_classes_says_so(names, message):
    for name in names:
        save(name)
    with pytest.raises(ValueError, match=message):
        read()


def test_arrays_of_any_usual_layout_and_type_are_images():
    for array in (PIXELS, PIXELS.transpose(2, 0, 1), PIXELS / 255, PIXELS.astype(int)):
        assert_array_equal(rgb_image(array), PIXELS)
    with pytest.raises(ValueError, match="between 0 and 1"):
        rgb_image(PIXELS.astype(float))
    with pytest.raises(ValueError, match=r"shape \(144,\) is no image"):
        rgb_image(PIXELS.ravel())
