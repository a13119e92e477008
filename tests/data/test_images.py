import itertools
import warnings

import numpy as np
import pytest
from helpers import abstract
from PIL import Image

import zoo
from zoo.data import pictures
from zoo.data.labelled import ImageSet


def layout(preset="fsdp", devices=None):
    return zoo.layout_of(abstract(preset, devices, name="mixer-nano", layers=1, image_size=16))


@pytest.fixture
def arrays(tmp_path):
    """Image i has i in its blue channel, and a red slope that shows crops and flips."""
    pixels = np.zeros((50, 16, 16, 3), np.uint8)
    pixels[..., 0], pixels[..., 2] = np.arange(16) * 16, np.arange(50)[:, None, None]
    np.savez(tmp_path / "a.npz", images=pixels, labels=np.arange(50) % 5)
    return tmp_path / "a.npz"


def take(batches, count):
    return np.concatenate([batch["inputs"] for batch in itertools.islice(batches, count)])


def test_the_splits_are_disjoint_cover_every_class_and_keep_their_labels(arrays):
    seen = {}
    for split in ("train", "val"):
        batches = zoo.data.global_to_host(
            list(zoo.data.images(arrays, layout(), batch_size=8, split=split, repeat=False))
        )
        seen[split] = np.concatenate([b["inputs"][b["weights"] == 1, 0, 0, 2] for b in batches])
        np.testing.assert_array_equal(
            np.concatenate([b["targets"][b["weights"] == 1] for b in batches]), seen[split] % 5
        )
    assert sorted([*seen["train"], *seen["val"]]) == list(range(50))
    assert sorted(seen["val"] % 5) == list(range(5))


def test_crops_and_flips_depend_on_seed_and_step_alone(arrays):
    whole, before, after = (zoo.data.images(arrays, layout(*where), batch_size=8) for where in ([], ["tp"], ["ddp", 1]))
    head = take(before, 5)
    after.set_state(before.get_state())
    pixels = take(whole, 12)
    np.testing.assert_array_equal(np.concatenate([head, take(after, 7)]), pixels)
    assert len(np.unique(pixels[:, 0, :, 0], axis=0)) > 60  # more looks than images: each epoch draws anew


@pytest.mark.parametrize(("flip", "looks"), [(False, 1), (True, 2)])
def test_crop_and_flip_can_be_turned_off(arrays, flip, looks):
    slopes = np.unique(
        take(zoo.data.images(arrays, layout(), batch_size=8, crop=False, flip=flip), 4)[:, 0, :, 0], axis=0
    )
    assert slopes.tolist() == [list(range(0, 256, 16)), list(range(240, -1, -16))][:looks]


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (5, 9), 100), (100, 100, 100)),
        ("deep.png", Image.new("I;16", (5, 9), 100 * 257), (100, 100, 100)),
        ("palette.gif", Image.new("RGB", (5, 9), "red").convert("P"), (255, 0, 0)),
        ("half.png", Image.new("RGBA", (5, 9), (255, 0, 0, 128)), (255, 127, 127)),
        ("print.JPG", Image.new("CMYK", (40, 9), (255, 0, 0, 0)), (0, 255, 255)),
    ],
)
def test_any_colour_mode_and_size_becomes_square_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    np.testing.assert_allclose(
        pictures.square(pictures.decode(tmp_path / name), 4), np.full((4, 4, 3), expected), atol=2
    )


def test_exif_rotation_is_applied(tmp_path):
    exif, stored = Image.Exif(), np.uint8([[0, 80], [160, 240]])
    exif[0x0112] = 6  # shown turned clockwise
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    assert pictures.square(pictures.decode(tmp_path / "a.png"), 2)[..., 0].tolist() == [[160, 0], [240, 80]]


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(root / name, "PNG")


def test_labels_follow_sorted_folder_names_and_strays_are_passed_over(tmp_path):
    write(tmp_path, "dog/1.PNG", "cat/1.png", "cat/more/2.png", "cat/._1.png", "cat/notes.txt", ".git/1.png", "top.png")
    found = ImageSet.open(tmp_path)
    assert (found.classes, found.labels.tolist()) == (("cat", "dog"), [0, 0, 1])


def test_train_and_val_folders_are_the_splits_and_share_the_labels(tmp_path):
    write(tmp_path, "train/cat/1.png", "train/dog/1.png", "val/dog/1.png")
    found = ImageSet.open(tmp_path)
    assert (found.labels.tolist(), found.held_out.tolist()) == ([0, 1, 1], [False, False, True])
    write(tmp_path, "val/emu/1.png")
    with pytest.raises(zoo.ZooError, match="'emu'"):
        ImageSet.open(tmp_path)


def test_a_corrupt_image_is_named(tmp_path):
    write(tmp_path, "cat/1.png", "cat/2.png")
    (tmp_path / "cat/2.png").write_bytes((tmp_path / "cat/1.png").read_bytes()[:45])
    with pytest.raises(zoo.ZooError, match=r"cat/2\.png"):
        next(zoo.data.images(tmp_path, layout("ddp", 1), batch_size=2))


def test_floats_up_to_one_are_scaled(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.full((2, 4, 4, 1), 0.2), labels=[[0], [1]])
    assert (ImageSet.open(tmp_path / "a.npz").items == 51).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": [1]}, "must hold the arrays"),
        ({"images": np.zeros((2, 3, 8, 8)), "labels": [0, 1]}, "has shape"),
        ({"images": np.full((2, 8, 8), -1.0), "labels": [0, 1]}, "between 0 and 255"),
        ({"images": np.zeros((2, 8, 8)), "labels": [0]}, "`labels`"),
        ({"images": np.zeros((2, 8, 8)), "labels": [0, 10]}, "classes=11"),
        ({"images": np.array([{}, {}]), "labels": [0, 1]}, "allow_pickle"),
    ],
)
def test_a_bad_npz_is_refused(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.data.images(tmp_path / "a.npz", layout("ddp", 1), batch_size=1)


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 13000 13000 255\n")
    with pytest.raises(zoo.ZooError, match="over the limit"), warnings.catch_warnings(action="ignore"):
        pictures.decode(tmp_path / "a.pgm")
