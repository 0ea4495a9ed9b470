import numpy as np

from tests.ops.cases import Case, check_against_onnxruntime, check_refused, ints, normal, positive, table

WORDS = np.array([["the", "Cat", "sat", "the", "Cat"]], object)
GRAMS = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1, "ngram_counts": [0, 2]}


@table(
    Case("DFT", normal(2, 8, 3, 1), opset=17, onesided=1),
    Case("DFT", normal(2, 3, 4, 2), np.int64(8), np.int64(-2), inverse=1),
    Case("STFT", normal(2, 30, 1), np.int64(3), positive(8)),
    Case("STFT", normal(1, 30, 1), np.int64(5), None, np.int64(8), onesided=0),
    Case("MelWeightMatrix", np.int32(10), np.int32(64), np.int32(16000), np.float32(60), np.float32(7000)),
    Case("HammingWindow", np.int32(9), opset=17, periodic=0),
    Case("StringConcat", WORDS, WORDS.T),
    Case("StringSplit", np.array(["a,b,,c", "d"], object), outputs=2, delimiter=",", maxsplit=2),
    Case("RegexFullMatch", np.array(["ab1", "é1", "ab"], object), pattern=r"\w+\d"),
    *(
        Case(
            "TfIdfVectorizer",
            WORDS,
            mode=mode,
            pool_strings=["the", "sat", "the", "Cat", "the", "sat"],
            ngram_indexes=[0, 1, 2, 3],
            weights=[0.5, 2.0, 3.0, 4.0],
            **GRAMS,
        )
        for mode in ["TF", "IDF", "TFIDF"]
    ),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


def test_stft_of_a_signal_without_its_last_axis_as_pytorch_exports_it():
    x, rest = normal(2, 30), (np.int64(3), positive(8))
    np.testing.assert_array_equal(Case("STFT", x, *rest).run(), Case("STFT", x[..., None], *rest).run())


def test_what_would_be_misread_is_refused():
    check_refused(Case("RegexFullMatch", WORDS, pattern="[[:alpha:]]+"), "POSIX class")
    check_refused(Case("StringNormalizer", WORDS, locale="tr_TR", case_change_action="UPPER"), "tr_TR")
    check_refused(Case("STFT", normal(1, 30, 1), ints(-1)[0], positive(8)), "frame_step")
