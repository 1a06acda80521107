"""Exports further models, records TensorFlow's answers, and checks tailrace against them.

    python more.py [NAME...] [--into DIR]

Run it in the "transformers" environment of get.py, with tailrace installed. Weights are seeded and
sizes are modest: these models are here for the shapes of their graphs. DIR becomes a corpus of its
own, so that `MODEL_CORPUS=DIR python check.py --models DIR` checks it again without TensorFlow.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import check
import numpy as np
import tensorflow as tf
from export import _save, _save_generate, _seed_weights
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

Feeds = dict[str, np.ndarray]
Recipe = Callable[[Path], Feeds]  # writes a SavedModel, and returns inputs for it

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # for TensorFlow 1's cells; it is read on their first use

RECIPES: dict[str, Recipe] = {}
SENTENCES = ["The plot was slow, but I loved the music!", "never again", "Good acting; a great ending."]
rng = np.random.default_rng(0)


def recipe(function: Recipe) -> Recipe:
    RECIPES[function.__name__] = function
    return function


def noise(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def tokens(batch: int, length: int, vocabulary: int) -> np.ndarray:
    """Each row has more zeros at its end than the one before."""
    kept = np.arange(length) < length - 3 * np.arange(batch)[:, None]
    return rng.integers(3, vocabulary, (batch, length), np.int32) * kept


def prompts(batch: int, length: int, vocabulary: int) -> Feeds:
    ids = tokens(batch, length, vocabulary)
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int32)}


def serve(model: Any, function: Any, path: Path, feeds: Feeds, open_axes: int = 1) -> Feeds:
    """Saves a function of the feeds, whose first axes may have any size."""
    specs = [
        tf.TensorSpec([None] * open_axes + list(x.shape[open_axes:]), tf.as_dtype(x.dtype), name)
        for name, x in feeds.items()
    ]
    _save(model, tf.function(function, input_signature=specs), path)
    return feeds


# transformers


def transformer(kind: str, task: str, **sizes: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = getattr(transformers, f"TFAutoModel{task}").from_config(config)
    model.build_in_name_scope()
    return model


def seq2seq_sizes(width: int, layers: int, heads: int) -> dict[str, int]:
    each = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    return {"d_model": width} | {f"{half}_{k}": n for half in ("encoder", "decoder") for k, n in each.items()}


def text_encoder(kind: str, path: Path, **sizes: Any) -> Feeds:
    sizes |= {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 3, "intermediate_size": 1024}
    model = transformer(kind, "ForSequenceClassification", vocab_size=2000, **sizes)
    return serve(model, lambda ids, mask: dict(model(ids, mask)), path, prompts(4, 48, 2000), open_axes=2)


@recipe
def t5_beam(path: Path) -> Feeds:
    sizes = {"d_model": 256, "d_ff": 1024, "num_layers": 2, "num_heads": 4, "vocab_size": 8000}
    model = transformer("t5", "ForSeq2SeqLM", decoder_start_token_id=0, **sizes)
    _save_generate(model, path, 32, max_new_tokens=24, num_beams=4, repetition_penalty=1.3)
    return prompts(2, 32, 8000)


@recipe
def bart_beam_xla(path: Path) -> Feeds:
    model = transformer("bart", "ForSeq2SeqLM", vocab_size=8000, init_std=0.1, **seq2seq_sizes(256, 2, 4))
    options = {"num_beams": 3, "min_length": 8, "length_penalty": 2.0, "forced_bos_token_id": 0}
    _save_generate(model, path, 32, jit=True, max_new_tokens=24, early_stopping=True, **options)
    return prompts(2, 32, 8000)


@recipe
def gpt2_contrastive(path: Path) -> Feeds:
    model = transformer("gpt2", "ForCausalLM", n_embd=256, n_layer=2, n_head=4, vocab_size=8000)
    options = {"penalty_alpha": 0.6, "top_k": 4, "pad_token_id": 0, "eos_token_id": 1}

    def generate(ids: Any, mask: Any) -> Any:
        return {"sequences": model.generate(ids, attention_mask=mask, max_new_tokens=16, **options)}

    return serve(model, generate, path, prompts(1, 16, 8000), open_axes=0)


@recipe
def whisper_greedy(path: Path) -> Feeds:
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    special |= {"suppress_tokens": [5, 9, 77], "begin_suppress_tokens": [2, 220]}
    sizes = {"vocab_size": 8000, "max_source_positions": 300, "init_std": 0.1, **seq2seq_sizes(256, 2, 4)}
    model = transformer("whisper", "ForSpeechSeq2Seq", **sizes, **special)

    def generate(features: Any) -> Any:
        return {"sequences": model.generate(features, max_new_tokens=24, forced_decoder_ids=[[1, 7], [2, 8]])}

    return serve(model, generate, path, {"features": noise(1, 80, 600)}, open_axes=0)


@recipe
def vit(path: Path) -> Feeds:
    sizes = {"hidden_size": 192, "num_attention_heads": 3, "num_hidden_layers": 4, "intermediate_size": 768}
    model = transformer("vit", "ForImageClassification", **sizes)
    return serve(model, lambda pixels: dict(model(pixels)), path, {"pixels": noise(2, 3, 224, 224)})


@recipe
def swin(path: Path) -> Feeds:
    model = transformer("swin", "ForImageClassification", image_size=112, depths=[2, 2], num_heads=[3, 6])
    return serve(model, lambda x: {"logits": model(x).logits}, path, {"pixels": noise(1, 3, 112, 112)})


@recipe
def distilbert(path: Path) -> Feeds:
    return text_encoder("distilbert", path, hidden_dim=1024)


@recipe
def roberta(path: Path) -> Feeds:
    return text_encoder("roberta", path, pad_token_id=0)


@recipe
def mpnet(path: Path) -> Feeds:
    return text_encoder("mpnet", path)


@recipe
def deberta(path: Path) -> Feeds:
    relative = {"relative_attention": True, "position_buckets": 32, "pos_att_type": ["p2c", "c2p"]}
    return text_encoder("deberta-v2", path, pooler_hidden_size=256, **relative)


@recipe
def wav2vec2(path: Path) -> Feeds:
    sizes = {"hidden_size": 192, "num_attention_heads": 3, "num_hidden_layers": 2, "intermediate_size": 768}
    model = transformer("wav2vec2", "", conv_dim=[128] * 7, **sizes)
    return serve(model, lambda x: {"states": model(x).last_hidden_state}, path, {"audio": noise(1, 16000)})


# Keras


def export(model: Any, path: Path, feeds: Feeds) -> Feeds:
    _seed_weights(model)
    model.export(str(path), verbose=False)
    return feeds


def application(name: str, path: Path) -> Feeds:
    import keras

    image = keras.Input((224, 224, 3), name="image")
    model = getattr(keras.applications, name)(weights=None, input_tensor=image, classifier_activation=None)
    return export(model, path, {"image": noise(1, 224, 224, 3) * 60 + 128})


@recipe
def densenet(path: Path) -> Feeds:
    return application("DenseNet121", path)


@recipe
def convnext(path: Path) -> Feeds:
    return application("ConvNeXtTiny", path)


@recipe
def mobilenet_v3(path: Path) -> Feeds:
    return application("MobileNetV3Small", path)


@recipe
def inception_v3(path: Path) -> Feeds:
    return application("InceptionV3", path)


@recipe
def unet(path: Path) -> Feeds:
    """With three ways up, an atrous middle, and pictures of any size."""
    import keras
    from keras import layers

    x = image = keras.Input((None, None, 3), name="image")
    skips = []
    for width in (16, 32, 64):
        x = layers.Conv2D(width, 3, padding="same")(x)
        x = layers.LeakyReLU()(layers.BatchNormalization()(x))
        skips.append(x := layers.SeparableConv2D(width, 3, padding="same", activation="relu")(x))
        x = layers.SpatialDropout2D(0.1)(layers.MaxPooling2D()(x))
    x = layers.GroupNormalization(8)(layers.Conv2D(128, 3, padding="same", dilation_rate=2)(x))
    ups = [
        layers.Conv2DTranspose(64, 3, 2, "same"),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.UpSampling2D(),
    ]
    for up, skip in zip(ups, skips[::-1]):
        x = layers.Concatenate()([up(x), skip])
        x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="elu")(x)
    classes = layers.Conv2D(5, 1, activation="softmax")(x)
    return export(keras.Model(image, classes), path, {"image": noise(1, 128, 160, 3)})


@recipe
def text_transformer(path: Path) -> Feeds:
    import keras
    from keras import layers

    vectorize, bag = layers.TextVectorization(), layers.TextVectorization(ngrams=2, output_mode="tf_idf")
    for layer in (vectorize, bag):
        layer.adapt(SENTENCES)
    text = keras.Input((), dtype="string", name="text")
    x = layers.Embedding(vectorize.vocabulary_size(), 128, mask_zero=True)(vectorize(text))
    for causal in (False, True):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x, use_causal_mask=causal))
        hidden = layers.Dropout(0.1)(layers.Dense(512, activation="gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(hidden))
    score = layers.Dense(3)(layers.GlobalAveragePooling1D()(x)) + layers.Dense(3)(bag(text))
    return export(keras.Model(text, score), path, {"text": np.array(SENTENCES, object)})


@recipe
def conv_lstm(path: Path) -> Feeds:
    import keras
    from keras import layers

    frames = keras.Input((None, 32, 32, 3), name="frames")
    x = layers.ConvLSTM2D(16, 3, padding="same", return_sequences=True, dropout=0.1)(frames)
    x = layers.Conv3D(16, 3, padding="same", activation="relu")(layers.BatchNormalization()(x))
    x = layers.Masking()(keras.ops.mean(x, axis=(2, 3)))
    x = layers.GRU(64, return_sequences=True, recurrent_dropout=0.2, reset_after=False)(x)
    x = layers.AdditiveAttention()([x, x])
    x = layers.SimpleRNN(32, go_backwards=True)(x)
    return export(keras.Model(frames, x), path, {"frames": noise(2, 10, 32, 32, 3)})


@recipe
def keras2_translator(path: Path) -> Feeds:
    """Keras 2 writes each recurrent layer as a function with a twin for cuDNN."""
    import tf_keras as keras
    from tf_keras import layers

    source, target = (keras.Input((None,), dtype="int32", name=name) for name in ("source", "target"))
    embed = layers.Embedding(500, 64, mask_zero=True, embeddings_initializer="normal")
    encoder = layers.Bidirectional(layers.GRU(64, return_sequences=True, return_state=True))
    memory, *states = encoder(embed(source))
    state = layers.Concatenate()(states)
    x = layers.LSTM(128, return_sequences=True, dropout=0.2)(embed(target), initial_state=[state, state])
    x = layers.Concatenate()([x, layers.Attention(use_scale=True)([x, memory])])
    model = keras.Model([source, target], layers.TimeDistributed(layers.Dense(500))(x))
    feeds = {"source": tokens(4, 30, 500), "target": tokens(4, 24, 500)}
    return serve(model, lambda source, target: {"logits": model([source, target])}, path, feeds, open_axes=2)


# TensorFlow's own idioms


@recipe
def speech_ctc(path: Path) -> Feeds:
    """A mel front end, a recurrent acoustic model and both CTC decoders."""
    import tf_keras as keras
    from tf_keras import layers

    stack = [layers.Conv1D(96, 5, 2, activation="relu"), layers.GRU(96, return_sequences=True)]
    model = keras.Sequential([keras.Input((None, 20)), *stack, layers.Dense(29)])

    def transcribe(audio: Any) -> Any:
        power = tf.abs(tf.signal.stft(audio, 400, 160, 512, pad_end=True)) ** 2
        mel = tf.tensordot(power, tf.signal.linear_to_mel_weight_matrix(64, 257, 16000, 125, 7500), 1)
        logits = 4 * model(tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 1e-3))[..., :20])
        steps, lengths = tf.transpose(logits, [1, 0, 2]), tf.fill(tf.shape(audio)[:1], tf.shape(logits)[1])
        (greedy,), _ = tf.nn.ctc_greedy_decoder(steps, lengths)
        (beam,), score = tf.nn.ctc_beam_search_decoder(steps, lengths, beam_width=8)
        texts = {"greedy": tf.sparse.to_dense(greedy), "beam": tf.sparse.to_dense(beam)}
        return {"logits": logits, "score": score, **texts}

    return serve(model, transcribe, path, {"audio": noise(2, 16000)}, open_axes=2)


@recipe
def combined_detector(path: Path) -> Feeds:
    """Letterboxes each picture in a map_fn, and ends in CombinedNonMaxSuppression."""
    import tf_keras as keras

    # TensorFlow's optimiser divides by a constant as a product, which is exact only for a power of two.
    size, classes, anchors = 256, 20, 3
    base = keras.applications.MobileNet((size, size, 3), 0.5, include_top=False, weights=None)
    maps = [base.get_layer(f"conv_pw_{n}_relu").output for n in (5, 11, 13)]
    heads = [keras.layers.Conv2D(anchors * (4 + classes), 3, padding="same")(x) for x in maps]
    model = keras.Model(base.input, heads)
    for weight in model.trainable_weights:
        if len(shape := weight.shape) == 4:
            inputs = np.prod(shape[:2] if "depthwise" in weight.name else shape[:3])
            weight.assign(noise(*shape) * np.sqrt(1.9 / inputs))

    def decode(head: Any) -> Any:
        side = tf.shape(head)[1]
        head = tf.reshape(head, [tf.shape(head)[0], side, side, anchors, 4 + classes])
        cells = tf.cast(tf.stack(tf.meshgrid(tf.range(side), tf.range(side)), -1)[:, :, None], tf.float32)
        centre = (cells + tf.sigmoid(head[..., :2])) / tf.cast(side, tf.float32)
        half = tf.exp(tf.clip_by_value(head[..., 2:4], -2, 2)) / tf.cast(side, tf.float32)
        rows = tf.concat([centre - half, centre + half, tf.sigmoid(head[..., 4:] - 2)], -1)
        return tf.reshape(rows, [tf.shape(head)[0], -1, 4 + classes])

    def detect(images: Any) -> Any:
        x = tf.map_fn(
            lambda x: tf.image.resize_with_pad(x, size, size), images, fn_output_signature="float32"
        )
        rows = tf.concat([decode(head) for head in model(x / 127.5 - 1)], 1)
        found = tf.image.combined_non_max_suppression(rows[:, :, None, :4], rows[..., 4:], 50, 50, 0.5, 0.05)
        return found._asdict()

    return serve(model, detect, path, {"images": rng.integers(0, 256, (2, 240, 320, 3), np.uint8)}, 3)


def save_graph(path: Path, build: Callable[..., dict[str, Any]], feeds: Feeds, open_axes: int = 1) -> Feeds:
    """As TensorFlow 1 does: ref variables, Switch and Merge, TensorArrays and an init op."""
    v1 = tf.compat.v1
    v1.disable_control_flow_v2()
    with v1.Graph().as_default(), v1.Session() as session, v1.variable_scope("", use_resource=False):
        v1.set_random_seed(0)
        inputs = {
            name: v1.placeholder(x.dtype, [None] * min(open_axes, x.ndim) + list(x.shape[open_axes:]), name)
            for name, x in feeds.items()
        }
        outputs = build(**inputs)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(path), inputs, outputs, v1.tables_initializer())
    v1.enable_control_flow_v2()
    return feeds


@recipe
def tf1_seq2seq(path: Path) -> Feeds:
    """A bidirectional dynamic_rnn, and a greedy decoder with attention that fills a growing TensorArray."""
    v1, width, words = tf.compat.v1, 128, 1000
    cells = v1.nn.rnn_cell

    def build(source: Any) -> Any:
        table = v1.get_variable("table", [words, width], initializer=v1.random_normal_initializer())
        lengths = tf.math.count_nonzero(source, 1, dtype=tf.int32)
        pair = cells.LSTMCell(width // 2, use_peepholes=True), cells.GRUCell(width // 2)
        halves, _ = v1.nn.bidirectional_dynamic_rnn(*pair, tf.gather(table, source), lengths, dtype="float32")
        memory, batch = tf.concat(halves, -1), tf.shape(source)[0]
        mask = tf.sequence_mask(lengths, tf.shape(source)[1])
        cell = cells.MultiRNNCell([cells.DropoutWrapper(cells.BasicLSTMCell(width)) for _ in range(2)])

        def step(time: Any, word: Any, state: Any, done: Any, said: Any) -> Any:
            query, state = cell(tf.nn.embedding_lookup(table, word), state)
            scores = tf.squeeze(tf.matmul(query[:, None], memory, transpose_b=True), 1)
            weights = tf.nn.softmax(v1.where(mask, scores, -np.inf * tf.ones_like(scores)))
            context = tf.reduce_sum(weights[..., None] * memory, 1)
            word = tf.argmax(tf.matmul(context + 8 * query, table, transpose_b=True), 1, tf.int32)
            word = v1.where(done, tf.zeros_like(word), word)
            return time + 1, word, state, done | tf.equal(word, 2), said.write(time, word)

        start = 0, tf.fill([batch], 1), cell.zero_state(batch, tf.float32), tf.fill([batch], False)
        *_, said = v1.while_loop(
            lambda *carried: ~tf.reduce_all(carried[3]),
            step,
            (*start, tf.TensorArray(tf.int32, 0, dynamic_size=True)),
            maximum_iterations=tf.reduce_max(lengths) + 5,
        )
        return {"words": tf.transpose(said.stack()), "memory": memory}

    return save_graph(path, build, {"source": tokens(4, 30, words)}, open_axes=2)


@recipe
def tf1_wide_and_deep(path: Path) -> Feeds:
    """What a canned Estimator serves: tf.Examples through feature columns."""
    columns = tf.compat.v1.feature_column
    age, tags = columns.numeric_column("age"), columns.categorical_column_with_hash_bucket("tags", 1000)
    town = columns.categorical_column_with_vocabulary_list("town", ["Ayr", "Ely", "Rye"], num_oov_buckets=2)
    level = columns.categorical_column_with_identity("level", 8, default_value=0)
    decade = columns.bucketized_column(age, [20, 30, 40, 50])
    weighted = columns.weighted_categorical_column(tags, "weights")
    wide = [town, decade, weighted, columns.crossed_column([decade, "town"], 100)]
    deep = [age, columns.indicator_column(town), columns.indicator_column(level)]
    deep += [columns.embedding_column(weighted, 16, "sqrtn"), columns.embedding_column(town, 8, max_norm=1)]

    def build(examples: Any) -> Any:
        features = tf.io.parse_example(examples, columns.make_parse_example_spec(wide + deep))
        x = columns.input_layer(features, deep)
        logits = tf.nn.relu(x @ noise(x.shape[1], 64) / 50) @ noise(64, 3)
        logits += columns.linear_model(features, wide, 3)
        names = tf.tile(tf.as_string(tf.range(3))[None], [tf.shape(logits)[0], 1])
        return {"scores": tf.nn.softmax(logits), "classes": names}

    def example(n: int) -> bytes:
        feature = (record := tf.train.Example()).features.feature
        feature["age"].float_list.value.append(18 + 3 * n)
        feature["town"].bytes_list.value.append([b"Ayr", b"Ely", b"Hull"][n % 3])
        feature["level"].int64_list.value.append(n)
        feature["tags"].bytes_list.value.extend(b"tag%d" % (n * i) for i in range(n % 4))
        feature["weights"].float_list.value.extend(range(1, 1 + n % 4))
        return record.SerializeToString()

    return save_graph(path, build, {"examples": np.array([example(n) for n in range(16)], object)})


def record(name: str, folder: Path) -> None:
    """Exports a model, stores its feeds and TensorFlow's answers beside it, and describes it."""
    global rng
    import tf_keras

    rng = np.random.default_rng(0)
    tf_keras.utils.set_random_seed(0)
    shutil.rmtree(folder, ignore_errors=True)
    feeds = RECIPES[name](folder)
    saved = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    outputs = sorted(saved.meta_graphs[0].signature_def["serving_default"].outputs)
    entry = {"name": name, "format": "savedmodel", "signature": "serving_default", "rtol": 1e-3, "atol": 1e-3}
    entry |= {"feeds": {key: key for key in feeds}, "fetches": outputs}
    case = check.Case(name, folder, list(feeds), outputs, list(feeds.values()), signature=entry["signature"])
    answers = check.runtimes.tensorflow(case.model, case.example)(*case.example)
    for file, arrays in (("feeds", feeds), ("expected", {str(i): x for i, x in enumerate(answers)})):
        np.savez(folder / file, **{k: x.astype("S") if x.dtype == object else x for k, x in arrays.items()})
    (folder / "entry.json").write_text(json.dumps(entry))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(RECIPES)}")
    parser.add_argument("--into", type=Path, metavar="DIR", default="~/.cache/tailrace-models/more")
    args, for_check = parser.parse_known_args()
    into, names = args.into.expanduser(), args.names or list(RECIPES)
    for name in names:
        if not (into / name / "entry.json").exists():
            record(name, into / name)
    entries = [json.loads(file.read_text()) for file in sorted(into.glob("*/entry.json"))]
    (into / "manifest.json").write_text(json.dumps(entries))
    command = [sys.executable, check.__file__, *names, "--models", str(into), *for_check]
    return subprocess.run(command, env=os.environ | {"MODEL_CORPUS": str(into)}).returncode


if __name__ == "__main__":
    sys.exit(main())
