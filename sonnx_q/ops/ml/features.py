"""Feature preparation. A map is a dict."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, Array, DType, is_float
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.ml.scores import DOMAIN
from sonnx_q.ops.registry import operator

_CAST_TYPES: dict[str, DType] = {
    "TO_FLOAT": FLOAT32,
    "TO_INT64": np.dtype(np.int64),
    "TO_STRING": np.dtype(object),
}


@operator("ArrayFeatureExtractor", domain=DOMAIN)
def array_feature_extractor(x: Array, indices: Array) -> Array:
    return np.atleast_2d(x)[..., indices.reshape(-1)]


@array_feature_extractor.types
def _(x: DType | None, indices: DType | None) -> list[DType | None]:
    return [x]  # the schema's shape rule misses that a vector becomes a row


@operator("Binarizer", domain=DOMAIN)
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return np.asarray(x > threshold).astype(x.dtype)


@operator("Scaler", domain=DOMAIN)
def scaler(x: Array, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Array:
    return ((x - np.array(offset, FLOAT32)) * np.array(scale, FLOAT32)).astype(FLOAT32)


@operator("Normalizer", domain=DOMAIN)
def normalizer(x: Array, *, norm: str = "MAX") -> Array:
    x = x.astype(FLOAT32)
    order = choice("norm", norm, {"MAX": None, "L1": 1, "L2": 2})
    size = x.max(-1, keepdims=True) if order is None else np.linalg.norm(x, order, -1, keepdims=True)
    return np.where(size == 0, x, x / size)


@operator("Imputer", domain=DOMAIN)
def imputer(
    x: Array,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    imputed = np.array(imputed_value_floats or imputed_value_int64s, x.dtype)
    return np.where(np.isnan(x) if np.isnan(replaced) else x == replaced, imputed, x)


@operator("FeatureVectorizer", domain=DOMAIN)
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int] = ()) -> Array:
    parts = []
    for x, width in zip(map(np.atleast_2d, inputs), inputdimensions, strict=True):
        columns = x.reshape(len(x), -1)[:, :width].astype(FLOAT32)
        parts.append(np.pad(columns, [(0, 0), (0, width - columns.shape[1])]))
    return np.hstack(parts)


@operator("OneHotEncoder", domain=DOMAIN)
def one_hot_encoder(
    x: Array, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Array:
    keys, categories = (x, cats_strings) if x.dtype == object else (x.astype(np.int64), cats_int64s)
    found = keys[..., None] == np.array(categories, keys.dtype)
    if not zeros and not found.any(-1).all():
        raise InputError(f"{x[~found.any(-1)][0]!r} is not one of the categories")
    return found.astype(FLOAT32)


def _translated(x: Array, keys: Sequence[Any], values: Array, default: Any) -> Array:
    def key(item: Any) -> Any:
        return item if item == item else None  # NaN finds NaN

    positions = {key(item): i for i, item in zip(range(len(values)), keys, strict=True)}
    found = np.array([positions.get(key(item), -1) for item in x.reshape(-1).tolist()], np.intp)
    return np.append(values, np.array(default, values.dtype))[found].reshape(x.shape)


@operator("CategoryMapper", domain=DOMAIN)
def category_mapper(
    x: Array,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    if x.dtype == object:
        return _translated(x, cats_strings, np.array(cats_int64s, np.int64), default_int64)
    return _translated(x, cats_int64s, np.array(cats_strings, object), default_string)


@operator("LabelEncoder", domain=DOMAIN)
def label_encoder(
    x: Array,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Array | None = None,
) -> Array:
    keys = keys_floats or keys_int64s or keys_strings if keys_tensor is None else keys_tensor.tolist()
    if values_tensor is None:
        dtype = FLOAT32 if values_floats else object if values_strings else np.int64
        values_tensor = np.array(values_floats or values_strings or values_int64s, dtype)
    default = {"f": default_float, "O": default_string}.get(values_tensor.dtype.kind, default_int64)
    return _translated(x, keys, values_tensor, default if default_tensor is None else default_tensor.item())


@label_encoder.upgrade(before=2)
def _(g: Builder, x: Value, *, classes_strings: Sequence[str], **defaults: Any) -> Value:
    numbers = range(len(classes_strings))
    return g(
        "CategoryMapper",
        x,
        domain=DOMAIN,
        cats_strings=classes_strings,
        cats_int64s=list(numbers),
        **defaults,
    )


@operator("DictVectorizer", domain=DOMAIN)
def dict_vectorizer(
    x: Mapping[Any, Any], *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Array:
    """The result has the type of the values; Python's floats are taken as float32."""
    sample = next(iter(x.values()), 0.0)
    dtype: Any = getattr(sample, "dtype", {float: FLOAT32, int: np.int64}.get(type(sample), object))
    missing = "" if isinstance(sample, str) else 0
    return np.array([[x.get(key, missing) for key in string_vocabulary or int64_vocabulary]], dtype)


@operator("CastMap", domain=DOMAIN)
def cast_map(
    x: Mapping[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    dtype = choice("cast_to", cast_to, _CAST_TYPES)
    keys = choice("map_form", map_form, {"DENSE": sorted(x), "SPARSE": range(max_map)})
    convert: Any = str if cast_to == "TO_STRING" else float
    return np.array([[convert(x.get(key, 0)) for key in keys]]).astype(dtype)


@cast_map.types
def _(x: None, *, cast_to: str, **_: Any) -> list[DType]:
    return [choice("cast_to", cast_to, _CAST_TYPES)]


@operator("ZipMap", domain=DOMAIN)
def zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = classlabels_strings or classlabels_int64s
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]
