"""The native kernels for strings, against the array kernels."""

import random
import tracemalloc
import unicodedata

import numpy as np
import pytest

import tailrace as tr
from tests.support.native_strings import PARTS, Both, agree, random_texts, strings

ops = tr.raw_ops
TEXTS = random_texts(200)
EVERY_LENGTH = strings(*(random.Random(n).randbytes(n) for n in range(200)))
GRAMS = {"separator": "_", "left_pad": "<", "right_pad": ">>"}


def decoded(x, **attrs):
    return ops.UnicodeDecodeWithOffsets(x, input_encoding="UTF-8", **attrs)


def transcoded(x, **attrs):
    return ops.UnicodeTranscode(x, input_encoding="utf8", output_encoding="UTF-8", **attrs)


OF_TEXTS = {
    "farm": lambda x: ops.StringToHashBucketFast(x, num_buckets=2**63 - 25),
    "murmur": lambda x: ops.StringToHashBucket(x, num_buckets=2**63 - 25),
    "sip": lambda x: ops.StringToHashBucketStrong(x, num_buckets=1009, key=[-3, 2**62]),
    "fingerprint": lambda x: ops.Fingerprint(x, "farmhash64"),
    "fingerprint of rows": lambda x: ops.Fingerprint(ops.Pack([x, x[::-1]], axis=1), "farmhash64"),
    "fingerprint of numbers": lambda x: ops.Fingerprint(ops.StringLength(x), "farmhash64"),
    "equal": lambda x: [ops.Equal(x[:, None], ops.StringLower(x)), ops.NotEqual(x, "")],
    "length": lambda x: [ops.StringLength(x), ops.StringLength(x, unit="UTF8_CHAR")],
    "case": lambda x: [ops.StringLower(x), ops.StringUpper(x)],
    "strip": ops.StringStrip,
    "join": lambda x: [ops.StringJoin([x, "-", x[::-1]], separator="::"), ops.Add(x, "!")],
    "reduce join": lambda x: [
        ops.ReduceJoin(ops.Pack([x, x[::-1]]), i, separator="+") for i in (0, 1, [0, 1])
    ],
    "segment join": lambda x: ops.UnsortedSegmentJoin(x, ops.StringLength(x) % 5, 6, separator="+"),
    "split at marks": lambda x: [*ops.StringSplit(x, ", \0"), *ops.StringSplit(x, ",", skip_empty=False)],
    "split into bytes": lambda x: ops.StringSplit(x, ""),
    "split at a separator": lambda x: [y for n in (-1, 0, 2) for y in ops.StringSplitV2(x, "ab", maxsplit=n)],
    "split at whitespace": lambda x: [y for n in (-2, 0, 1, 3) for y in ops.StringSplitV2(x, "", maxsplit=n)],
    "split at a fed separator": lambda x: ops.StringSplitV2(x, ops.ReduceJoin(x[:1], 0)),
    "decode": decoded,
    "decode, ignoring": lambda x: decoded(
        x, errors="ignore", replace_control_characters=True, Tsplits="int32"
    ),
    "decode strictly": lambda x: decoded(x, errors="strict"),
    "transcode": lambda x: [
        transcoded(x, replacement_char=n, replace_control_characters=True) for n in (63, -5)
    ],
}


@pytest.mark.parametrize("build", OF_TEXTS.values(), ids=OF_TEXTS)
def test_ops_on_texts(build):
    agree(build, TEXTS, EVERY_LENGTH, strings(*[b""] * 200), TEXTS[:0], strings(b"one, two"))


@pytest.mark.parametrize("unit", ["BYTE", "UTF8_CHAR"])
def test_substrings(unit):
    chance = np.random.default_rng(0)
    counts = np.int64([len(x if unit == "BYTE" else x.decode(errors="surrogateescape")) for x in TEXTS])
    pos, lengths = (
        chance.integers(-counts, counts + 1),
        chance.choice([-1, 0, 1, 3, 9, 2**63 - 1], len(TEXTS)),
    )
    wrong = [(strings("é!".encode(), b""), np.int64([n, 0]), np.int64([1, 1])) for n in (4, -4, -(2**63))]
    _, *errors = agree(lambda *x: ops.Substr(*x, unit=unit), (TEXTS, pos, lengths), *wrong)
    assert all("is out of range for" in error.cause for error in errors)


@pytest.mark.parametrize("pad_width", [-1, 0, 1])
@pytest.mark.parametrize("widths", [[1, 2], [4], []])
def test_ngrams(widths, pad_width):
    def build(*x):
        return ops.StringNGrams(
            *x, ngram_widths=widths, pad_width=pad_width, preserve_short_sequences=True, **GRAMS
        )

    good, bad = [0, 0, 1, 3, 6, 12], [[1, 12], [0, 11], [0, 13, 12], [0]]
    found = agree(build, *[(TEXTS[:12], np.int32(x)) for x in (good, *bad)], (TEXTS[:0], np.int32([0, 0])))
    assert all("must rise from 0 to 12" in error.cause for error in found[1:-1])


@pytest.mark.parametrize("errors", ["strict", "replace", "ignore"])
def test_encoding(errors):
    good = [0, 0x7F, 0x80, 0x7FF, 0x800, 0xD7FF, 0xE000, 0xFFFF, 0x10000, 0x10FFFF]
    requests = [(np.int32([*good, n]), np.int64([0, 0, 4, 11])) for n in (65, -1, 0xD800, 0xDFFF, 0x110000)]
    requests += [(np.int32(good), np.int64(splits)) for splits in ([0], [0, 11], [0, 12, 10])]
    agree(lambda *x: ops.UnicodeEncode(*x, errors=errors, output_encoding="UTF-8"), *requests)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64", "bool"])
def test_integers_as_text(dtype):
    def build(x):
        return [ops.AsString(x), *(ops.AsString(x, width=4, fill=fill) for fill in ("", *" +-0#"))]

    agree(build, np.int64([0, 1, -1, 10, 127, -128, 12345, -(2**63), 2**63 - 1]).astype(dtype))


NUMBERS = """
    0 -0 +7 007 2147483647 2147483648 -2147483648 -2147483649 4294967295 4294967296 9223372036854775807
    9223372036854775808 -9223372036854775808 18446744073709551615 18446744073709551616 1. .5 . 1e 1e+ 1E-3
    1e22 1e23 9007199254740993 0.1e-22 4.9e-324 2e-324 1.7976931348623159e308 1e99999999999999999999999
    0e999 inf -Infinity nAn infinit 0x10 -0X1.8p1 0x.8 0x 0x1p 0x1p9999 0x1p-1074 0xg x1 1x
    1_0 +-1 - 1.5.2 1,5 3.4028236e38
"""


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64", "float32", "float64"])
def test_text_as_numbers(dtype):
    chance = np.random.default_rng(0)
    reals = chance.standard_normal(150) * 10.0 ** chance.integers(-30, 30, 150)
    texts = [*NUMBERS.encode().split(), b"", b" \t12\n", b"1 2", b"1\0", b"0." + b"0" * 400 + b"1e400"]
    texts += [b"%.*g" % (1 + i % 19, x) for i, x in enumerate(reals)]
    texts += random_texts(300, parts=[b"%c" % x for x in b"0011199..eE+-xpa "], most=7).tolist()
    both = Both(lambda x: ops.StringToNumber(x, out_type=dtype), strings(b"1"), guard=True)
    outcomes = [both(strings(text)) for text in texts]
    assert both.is_native
    assert sum(isinstance(x, list) for x in outcomes) > 30


CLASSES = [
    r"[!-/:-@\[-`{-~]", r"\s+", r"[^a-z]", r"([?,¿])", r"\p{Mn}", r"\W+", r".", r"(?:\s+|\pP|東)",
    r"[[:^alpha:]]|a", "ab", r"\[ ", "é,", "bb", r"[\x{80}-\x{7ff}]|[\x{800}-\x{10ffff}]",
]  # fmt: skip


@pytest.mark.parametrize("pattern", CLASSES)
def test_plain_text_and_classes_of_characters_are_native(pattern):
    def build(x):
        once = ops.StaticRegexReplace(x, pattern=pattern, rewrite="_", replace_global=False)
        return [once, *(ops.RegexReplace(x, pattern, rewrite) for rewrite in ("", r" \0\\\0"))]

    agree(build, TEXTS)


@pytest.mark.parametrize(
    "pattern",
    ["a.", r"\.|" * 60 + "ab", "a*", "a+?", "a|b+", "^a", "(?i)z", "[^]|[a]", r"(a)|(b)", "[", r"\b", ""],
)
def test_any_other_pattern_is_left_to_re2(pattern):
    both = Both(lambda x: ops.StaticRegexReplace(x, pattern=pattern, rewrite="_"), TEXTS)
    both(TEXTS)
    assert not both.is_native


def test_an_empty_match_never_parts_a_character(run):
    found = run(ops.StaticRegexReplace, strings("é東aa".encode()), pattern="a*", rewrite="-")
    assert found.item().decode() == "-é-東-"


@pytest.mark.parametrize("keep", ["", r"(\pP|東)", r"[ \t]+|,"])
def test_splitting_at_a_class_of_characters(keep):
    agree(lambda x: ops.RegexSplitWithOffsets(x, r"(\s+|\pP|東)", keep), TEXTS, TEXTS[:0])


@pytest.mark.parametrize("form", ["NFC", "nfd", "NFKC", "NFKD", "case fold"])
def test_normal_forms(form):
    def build(x):
        return ops.CaseFoldUTF8(x) if form == "case fold" else ops.NormalizeUTF8(x, normalization_form=form)

    points = [*range(0xD800), *range(0xE000, 0x20000), *range(0x2F800, 0x2FB00), *range(0xE0000, 0xE1010)]
    every = "".join(map(chr, points))
    texts = [every, unicodedata.normalize("NFD", every), "a" + "\u0301\u0323\u0334" * 300]
    parts = [
        *PARTS,
        *(x.encode() for x in "AeU\u0323\u0308\u0345\u0344\u00ad\u1100\u1161\u11a8가ᾳǄ\u09c7\u09be\ufdfa"),
    ]
    agree(build, random_texts(400, parts=parts), strings(*(text.encode() for text in texts)))


@pytest.mark.parametrize("op", ["TFText>RoundRobinTrim", "TFText>RoundRobinGenerateMasks"])
def test_round_robin(op):
    def build(limit, *x):
        return getattr(ops, op)(limit, x[:3], x[3:], **{"N": 3} if op.endswith("Trim") else {})

    splits = [np.int32([0, *row.cumsum()]) for row in np.random.default_rng(0).integers(0, 7, (3, 25))]
    values = [TEXTS[: x[-1]] for x in splits]
    requests = [(np.array(limit, "int32"), *values, *splits) for limit in (-1, 0, 1, 5, 8, 13, 99)]
    *_, error = agree(build, *requests, (np.array(3, "int32"), *values, *splits[:2], splits[2][::-1].copy()))
    assert "must rise" in error.cause


def _columns(x, ids, rows):
    """The indices, values and shapes of two sparse columns, and then a dense one."""
    indices, values, shape = ops.StringSplitV2(x, ",")
    places = ops.Pack([rows, rows], axis=1)
    return [indices, places, values, ids, shape, shape, x[:, None]]


MIXED = {"N": 2, "sparse_types": ["string", "int64"], "dense_types": ["string"]}
CROSSES = {
    "hashed": lambda parts: ops.SparseCross(
        parts,
        hashed_output=True,
        num_buckets=0,
        hash_key=-7,
        out_type="int64",
        internal_type="int64",
        **MIXED,
    ),
    "joined": lambda parts: ops.SparseCrossV2(parts, "&", **MIXED),
    "salted": lambda parts: ops.SparseCrossHashed(parts, 1000, True, [5, -6], **MIXED),
    "not strong": lambda parts: ops.SparseCrossHashed(parts, 1000, False, [5, -6], **MIXED),
    "dense": lambda parts: ops.SparseCrossV2(
        [parts[-1]] * 2, "", N=0, sparse_types=[], dense_types=["string"] * 2
    ),
}


@pytest.mark.parametrize("cross", CROSSES.values(), ids=CROSSES)
def test_crosses(cross):
    ids, rows = np.int64([4, -1, 2**40, 0, 9]), np.int64([7, 0, 7, 3, 7])
    requests = [(TEXTS[:n], ids, rows) for n in (12, 7, 0)]
    agree(lambda *x: cross(_columns(*x)), *requests)


@pytest.mark.parametrize("rows", [-1, -5, 1, 3, 2**40, 2**63 - 1])
def test_a_cross_refuses_a_shape_that_lies(rows):
    def build(ids, shape):
        types = {"sparse_types": ["int64"], "dense_types": ["int64"]}
        return ops.SparseCrossV2([np.int64([[0, 0], [1, 0]]), ids, shape, ids[:, None]], "", N=1, **types)

    both = Both(build, ids := np.int64([7, 8]), np.int64([2, 1]), max_memory=1 << 20)
    assert both.is_native and both(ids, np.int64([2, 1]))[1].tolist() == [b"77", b"88"]
    with pytest.raises(tr.Error, match=r"rows|max_memory|not in \[0, 1\)"):
        both.native.run(both.outputs, dict(zip(both.inputs, [ids, np.int64([rows, 1])])))


def test_strings_outlive_the_iteration_that_made_them():
    def build(x):
        def body(i, older, newer):
            return i + 1, newer, ops.StringJoin([ops.AsString(i), older])

        return tr.while_loop(lambda i, *_: i < 300, body, [0, x, x])[1:]

    ((older, newer),) = agree(build, strings(b"a", b""))
    assert newer[0].startswith(b"299297") and older[0].endswith(b"420a")


def test_strings_from_an_island_outlive_their_iteration():
    def body(i, kept):
        return i + 1, kept.write(i, ops.StaticRegexReplace(ops.AsString(i), pattern="^", rewrite="number "))

    def build(iterations):
        return tr.while_loop(
            lambda i, _: i < iterations, body, [0, tr.TensorArray("string", size=iterations)]
        )[1].stack()

    (found,) = Both(build, np.array(2, "int32"))(np.array(50, "int32"))
    assert found.tolist() == [b"number %d" % i for i in range(50)]


def wide_cross(x):
    column = ops.Reshape(x, [1, -1])
    return ops.SparseCrossV2([column] * 3, "", N=0, sparse_types=[], dense_types=["string"] * 3)


def padded_feature(x):
    keys = [strings(), strings(b"a"), strings()]
    types = {"sparse_types": [], "ragged_value_types": [], "ragged_split_types": []}
    return ops.ParseExampleV2(
        x, strings(), *keys, [np.int64(0)], num_sparse=0, dense_shapes=[(None,)], **types
    )


def padded_grams(x):
    options = {"ngram_widths": [9000], "pad_width": -1, "preserve_short_sequences": False}
    return ops.StringNGrams(x, ops.Pack([0, ops.Size(x)]), **options, **GRAMS)


ONE_LONG_ROW = b"\n\xf4\x07\n\xf1\x07\n\x01a\x12\xeb\x07\x1a\xe8\x07\n\xe5\x07" + bytes(997)
MULTIPLYING = {
    wide_cross: TEXTS,
    padded_feature: strings(ONE_LONG_ROW, *[b""] * 5000),
    padded_grams: TEXTS,
}


@pytest.mark.parametrize("build", MULTIPLYING)
def test_what_multiplies_its_input_obeys_max_memory(session, build):
    with tr.Graph() as graph:
        outputs = build(x := ops.Placeholder(dtype="string", shape=[None]))
    tracemalloc.start()
    with pytest.raises(tr.LimitError, match="max_memory"):
        session(graph, max_memory=1 << 20).run(list(outputs), {x: MULTIPLYING[build]})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 << 20


def test_new_strings_obey_max_memory():
    with tr.Graph() as graph:
        iterations = ops.Placeholder(dtype="int32", shape=[])
        _, text = tr.while_loop(lambda i, _: i < iterations, lambda i, x: (i + 1, x + x), [0, b"weir"])
    session = tr.Session(graph, max_memory=1 << 20)
    for _ in range(3):  # each run has all of it
        assert len(session.run(text, {iterations: 16}).item()) == 4 << 16
    with pytest.raises(tr.LimitError, match="no room for another string, of 524,288 bytes"):
        session.run(text, {iterations: 60})


@pytest.mark.parametrize("threads", [1, 3])
def test_a_loop_frees_the_strings_that_it_has_done_with(threads):
    def build(x):
        def append(i, text):
            return i + 1, text + ops.AsString(i % 10)

        def body(i, texts, kept):
            _, digits = tr.while_loop(lambda j, _: j < i % 4, append, [0, early[0]])
            texts = ops.ConcatV2([ops.StringUpper(texts + digits), ops.AsString(i)[None]], 0)
            return i + 1, texts, kept.write(i, texts[-2])

        early = ops.StringLower(x)
        _, texts, kept = tr.while_loop(
            lambda i, *_: i < 150, body, [0, x, tr.TensorArray("string", size=150)]
        )
        return early, texts, kept.stack()

    x = np.tile(strings(b"Ab", b"c"), 400)
    both = Both(build, x, threads=threads, max_memory=6 << 20)  # it makes 85 MB
    assert both.is_native and isinstance(both(x), list)


def test_threads_share_a_large_batch():
    def build(x):
        tokens = ops.StringSplitV2(ops.StringLower(x), "")
        return [*tokens, ops.StringToHashBucketFast(ops.StringJoin([tokens[1], "!"]), num_buckets=99)]

    Both(build, TEXTS, threads=3)(np.tile(TEXTS, 40))
