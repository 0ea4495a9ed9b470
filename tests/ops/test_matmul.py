"""MatMul, Gemm and Einsum."""

import numpy as np
import pytest

from tests.ops.cases import Case, check_against_onnxruntime, check_refused, ints, normal, table


@table(
    *(
        Case("MatMul", normal(*a), normal(*b))
        for a in ((4,), (0, 4), (2, 1, 3, 4))
        for b in ((4,), (4, 5), (3, 4, 2))
    ),
    Case("MatMul", normal(2, 3, 0), normal(0, 4)),
    Case("MatMul", ints(2**40, 1).reshape(1, 2), ints(2**20, 1).reshape(2, 1)),
    Case("Gemm", normal(4, 3), normal(5, 4), normal(3, 1), opset=7, alpha=0.5, beta=2.0, transA=1, transB=1),
    Case("Gemm", normal(3, 4), normal(4, 5), np.float32([np.nan]), beta=0.0),
    Case("Gemm", normal(0, 4), normal(4, 5), normal()),
    Case("Einsum", normal(2, 3, 4), normal(2, 4, 5), equation="... i j, ...jk"),
    Case("Einsum", normal(3, 3), equation="ii"),
    Case("Einsum", normal(2, 3), equation="ba"),
    Case("Einsum", normal(), normal(3), normal(3, 2), equation=",i,ij->j"),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("MatMul", normal(2, 3), normal(4, 2)), "cannot be multiplied"),
        (Case("MatMul", normal(), normal(1)), "cannot be multiplied"),
        (Case("Gemm", normal(1, 3), normal(3, 2), normal(4, 2)), "does not broadcast"),
        (Case("Gemm", normal(2, 3), normal(1, 3, 2)), "expected a matrix"),
        (Case("Einsum", normal(2), equation="i,i"), "2 terms for 1"),
    ],
    ids=str,
)
def test_refuses(case, message):
    check_refused(case, message)
