"""Saves the seeded Keras models that cpu.py times: `python keras_models.py FOLDER`."""

import sys

import keras
from keras import layers as L

keras.utils.set_random_seed(0)
ids = keras.Input((None,), dtype="int32")
words = L.Embedding(10_000, 128, mask_zero=True)(ids)
tagger = L.Dense(20, "softmax")(L.Bidirectional(L.LSTM(128, return_sequences=True))(words))
x = L.Embedding(10_000, 128)(ids)
for _ in range(4):
    x = L.LayerNormalization()(x + L.MultiHeadAttention(4, 32)(x, x))
    x = L.LayerNormalization()(x + L.Dense(128)(L.Dense(512, "gelu")(x)))
models = {
    "bilstm_tagger": keras.Model(ids, tagger),
    "transformer": keras.Model(ids, L.Dense(2)(L.GlobalAveragePooling1D()(x))),
    "mobilenet_v2": keras.applications.MobileNetV2(weights=None),
    "resnet50": keras.applications.ResNet50(weights=None),
}
for name, model in models.items():
    model.save(f"{sys.argv[1]}/{name}.keras")
