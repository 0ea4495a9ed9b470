"""Real pictures and text for the benchmarks."""

import numpy as np

from sonnx_q.formats.dtypes import Array

Feed = dict[str, Array]
_IMAGENET_MEAN, _IMAGENET_DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def crops(count: int, seed: int = 0) -> Array:
    """[count, 3, 224, 224], cut in turn from the two sample photographs of scikit-learn."""
    from sklearn.datasets import load_sample_images

    random, batch = np.random.default_rng(seed), np.empty((count, 3, 224, 224), np.float32)
    for index, photograph in enumerate((load_sample_images().images * count)[:count]):
        row, column = random.integers(np.subtract(photograph.shape[:2], 224))
        pixels = photograph[row:, column:][:224, :224] / 255
        batch[index] = np.moveaxis((pixels - _IMAGENET_MEAN) / _IMAGENET_DEVIATION, -1, 0)
    return batch


def passages(repository: str, text: str, count: int, length: int) -> Array:
    """The start of a text as [count, 1, length]. Each passage has the model's special tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    ids = tokenizer(text, truncation=True, max_length=length, return_overflowing_tokens=True)["input_ids"]
    return np.array(ids[:count], np.int64).reshape(count, 1, length)
