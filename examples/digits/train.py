"""Trains a small CNN to read handwritten digits, and writes it beside this script as an int8 model.

    pip install tensorflow scikit-learn && python examples/digits/train.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, 1998, UCI Machine Learning Repository, CC BY 4.0): 1,797 images of 8x8 pixels.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

HERE = Path(__file__).parent
SEED = 0


def train(images: np.ndarray, labels: np.ndarray) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1), batch_size=1, name="image"),
            keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
            keras.layers.DepthwiseConv2D(3, padding="same", activation="relu"),
            keras.layers.Conv2D(32, 1, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
    model.fit(images, labels, epochs=30, verbose=0)
    return model


def quantize(model: keras.Model, images: np.ndarray) -> bytes:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in images)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()


def main() -> None:
    keras.utils.set_random_seed(SEED)
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, test_size=0.2, random_state=SEED, stratify=digits.target
    )
    model = train(train_images, train_labels)
    accuracy = np.mean(model.predict(test_images, verbose=0).argmax(axis=1) == test_labels)
    (HERE / "digits.tflite").write_bytes(quantize(model, train_images))
    # The first held-out image of each digit, from 0 to 9, whether the model reads it right or not.
    np.save(HERE / "samples.npy", [test_images[test_labels == digit][0] for digit in range(10)])
    print(f"Float accuracy on {len(test_labels)} held-out images: {accuracy:.1%}")


if __name__ == "__main__":
    main()
