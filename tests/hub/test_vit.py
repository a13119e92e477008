"""The Vision Transformer against transformers'."""

import json

import numpy as np
import pytest
from helpers import image_batch
from references import compare, randomised, tensors_in

import zoo
from zoo.cli import main

pytestmark = pytest.mark.slow

SHAPE = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4}
SHAPE |= {"image_size": 16, "patch_size": 4, "num_labels": 10}
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


def test_logits_gradients_and_the_round_trip_are_transformers(tmp_path):
    import torch
    import transformers

    classifier, batch = transformers.ViTForImageClassification, image_batch()
    theirs = randomised(classifier(transformers.ViTConfig(**SHAPE)))
    theirs.save_pretrained(tmp_path / "in")
    (tmp_path / "in/preprocessor_config.json").write_text(
        json.dumps({"size": 16, "image_mean": MEAN, "image_std": STD})
    )
    model = zoo.load(tmp_path / "in", "hybrid")
    zoo.export(model, tmp_path / "same")
    assert tensors_in(tmp_path / "same") == tensors_in(tmp_path / "in")
    processor = transformers.ViTImageProcessorPil.from_pretrained(tmp_path / "same")
    assert (list(processor.image_mean), list(processor.image_std)) == (MEAN, STD)
    pixels = torch.tensor(np.stack(processor(list(batch["inputs"])).pixel_values))
    compare(model, theirs, batch, lambda model: model(pixels).logits, classifier.from_pretrained, tmp_path / "out")


def test_one_without_a_head_is_given_a_new_one_only_on_request(tmp_path):
    import transformers

    randomised(transformers.ViTModel(transformers.ViTConfig(**SHAPE))).save_pretrained(tmp_path)
    assert zoo.load(tmp_path, classes=7)(image_batch(2)["inputs"]).shape == (2, 7)
    with pytest.raises(zoo.ZooError, match="has no head"):
        zoo.load(tmp_path)
    with pytest.raises(zoo.ZooError, match="has no head"):
        zoo.predict(tmp_path, "cat.png")
    np.savez(tmp_path / "set.npz", images=np.zeros((8, 16, 16, 3), np.uint8), labels=np.arange(8) % 2)
    with pytest.raises(zoo.ZooError, match="has no head"):
        zoo.evaluate(tmp_path, data=tmp_path / "set.npz")


def test_predict_with_real_weights_gives_transformers_probabilities(tmp_path, capsys):
    import torch
    import transformers
    from PIL import Image
    from sklearn.datasets import load_sample_image

    name, photo = "google/vit-base-patch16-224", Image.fromarray(load_sample_image("flower.jpg"))
    photo.save(tmp_path / "flower.png")
    theirs = transformers.ViTForImageClassification.from_pretrained(name)
    with torch.no_grad():
        inputs = transformers.ViTImageProcessorPil.from_pretrained(name)(photo, return_tensors="pt")
        expected = theirs(**inputs).logits[0].softmax(-1).topk(5)
    capsys.readouterr()
    assert main(["predict", f"hf:{name}", str(tmp_path / "flower.png"), "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert [guess["name"] for guess in row["top"]] == [theirs.config.id2label[i] for i in expected.indices.tolist()]
    np.testing.assert_allclose([guess["probability"] for guess in row["top"]], expected.values, atol=1e-4)
