"""Trains the demo's depthwise CNN and writes it, with its samples, into the package.

Needs tensorflow and scikit-learn. The digits are "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

FOLDER = Path(__file__).resolve().parent.parent / "quantkit" / "demo"
TEST_COUNT = 500
CALIBRATION_COUNT = 200


def network() -> keras.Model:
    image = keras.Input((8, 8, 1), name="image")
    x = keras.layers.Conv2D(24, 3, padding="same", activation="relu")(image)
    for width, stride in ((48, 1), (96, 2), (128, 1)):
        for layer in (keras.layers.DepthwiseConv2D(3, stride, "same"), keras.layers.Conv2D(width, 1)):
            x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(layer(x)))
    return keras.Model(image, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(x)), name="digits")


def main() -> None:
    keras.utils.set_random_seed(0)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = (digits.images[order, ..., None] / 16).astype(np.float32)
    labels = digits.target[order]
    model = network()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(images[TEST_COUNT:], labels[TEST_COUNT:], epochs=12, verbose=0)
    (FOLDER / "digits.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    np.savez_compressed(FOLDER / "calibration.npz", image=images[TEST_COUNT : TEST_COUNT + CALIBRATION_COUNT])
    np.savez_compressed(FOLDER / "test.npz", image=images[:TEST_COUNT], labels=labels[:TEST_COUNT])


if __name__ == "__main__":
    main()
