import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import InputError, Task, Variant
from autotune.core.shapes import distance, parse_shape
from autotune.formats.shapes_file import read_shapes, read_shapes_and_ranges
from autotune.records import Shape
from autotune.tasks.mxfp4 import TIMED, task

MNK = ("m", "n", "k")


@pytest.mark.parametrize(
    "form",
    [
        "64,7168,2048",
        "64x7168x2048",
        "64 X 7168 X 2048",
        "64×7168×2048",
        "(64, 7168, 2048)",
        "[64,7168,2048,]",
        " 64 7168 2048 ",
        "m=64,n=7168,k=2048",
        "K = 2048, M = 64, N = 7168",
        "k: 2048; m: 64; n: 7168",
        (64, 7168, 2048),
        [np.int64(64), 7168, "2048"],
        torch.Size([64, 7168, 2048]),
        {"k": 2048, "n": 7168, "m": 64},
    ],
)
def test_every_form_is_the_same_shape(form):
    assert parse_shape(form, MNK).key == "m=64,n=7168,k=2048"


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("64,7168", "2 part"),
        ("", "0 part"),
        ("64,7,168,2048", "4 part"),
        ("64,,2048", "n must be a whole number"),
        ("0,1,64", "m must be positive"),
        ("4,-1,64", "n must be positive"),
        ("4.5,1,64", "m must be a whole number"),
        ((True, 1, 64), "m must be a whole number"),
        ("m=1,m=2,k=64", "m twice"),
        ("m=1,z=2,k=64", "'z'"),
        ("4,abc,64", "n must be a whole number"),
        ("4,4,100", "multiple of 64"),
    ],
)
def test_a_bad_shape_names_its_cause(form, cause):
    with pytest.raises(InputError, match=cause):
        task.shape(form)


@pytest.mark.parametrize("form", ["8,fp4x2", "8 fp4x2", "n=8,dtype=fp4x2", (8, "fp4x2")])
def test_a_word_may_hold_an_x(form):
    assert parse_shape(form, ("n", "dtype")) == {"n": 8, "dtype": "fp4x2"}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 10**12), st.from_regex(r"[a-z][a-z0-9_]{0,8}", fullmatch=True))
def test_a_key_reads_back(number, word):
    shape = parse_shape((number, word), ("n", "dtype"))
    assert Shape.from_key(shape.key) == parse_shape(str(shape), ("n", "dtype")) == shape


def test_words_must_match_to_be_near():
    assert distance(Shape(n=8, dtype="a"), Shape(n=8, dtype="b")) == math.inf
    assert distance(Shape(n=8, dtype="a"), Shape(n=16, dtype="a")) < distance(Shape(n=8), Shape(n=64))


@pytest.mark.parametrize(
    "text",
    [
        "4,2880,512\n16,2112,7168\n",
        "\ufeff4,2880,512\r\n\r\n16,2112,7168",
        "My shapes\n4;2880;512\n;;\n16;2112;7168;\n",
        "Shapes for 2026,,\n\nK,M,N,note\n512,4,2880,small\n7168.0,16.0,2112.0,\n",
        '"m"\t"n"\t"k"\n"4"\t"2880"\t"512"\n16\t2112\t7168\n',
        "# timed\n4x2880x512  # small\n(16, 2112, 7168),\n",
        "4,2.88E+03,512\n16,2112.0,7168\n",
        "m=4,n=2880,k=512\rm=16,n=2112,k=7168\r",
    ],
)
def test_shapes_files_as_people_save_them(text):
    Path("shapes.csv").write_bytes(text.encode())
    assert [tuple(shape.values()) for shape in read_shapes(task, "shapes.csv", list)] == TIMED[:2]


@pytest.mark.parametrize(
    ("text", "shapes", "left_out"),
    [
        ("bf16,1..4096\nfp16,1..4096", "bf16,1..4096 fp16,1..4096", []),
        ("bf16 1024\nfp16 1024", "bf16,1024 fp16,1024", []),
        ("bf16,1024.0", "bf16,1024", []),
        ("bf16,8\ndtype,n\nfp16,4", "bf16,8 fp16,4", []),
        ("dtype,n\nbf16,8\nn,dtype\n4,fp16", "bf16,8 fp16,4", []),
        ("max,8\nsum,4", "max,8 sum,4", []),
        ("My shapes\nbf16 8", "bf16,8", [1]),
        ("Made on,2026-01-31\ndtype,n\nbf16,8", "bf16,8", [1]),
        ("bf16,8\nfp16,4\nTotal,12", "bf16,8 fp16,4", [3]),
        ("bf16 8\nSubtotal: 8\nfp16 4\nGRAND TOTAL 12", "bf16,8 fp16,4", [2, 4]),
        ("layer,dtype,n\ntotal_proj,bf16,8\nTotal,,8\nAverage,,8", "bf16,8", [3, 4]),
        ("dtype,n,note\nbf16,8,total of a batch\n,8,Total", "bf16,8", [3]),
    ],
)
def test_each_line_of_a_shapes_file_is_a_shape_or_is_named(text, shapes, left_out):
    own, said = Task("own", ("dtype", "n"), print, print, [Variant("only", print)]), []
    Path("shapes.csv").write_text(text)
    assert list(map(str, read_shapes_and_ranges(own, "shapes.csv", said.extend))) == shapes.split()
    assert [int(line.split()[2]) for line in said] == left_out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("4,2880\n16,2112,7168", "line 1"),
        ("4,2880,512\n\n16,2,112,7168", "line 3"),
        ("", "no shapes"),
        ("4,64,64\n#REF!,64,64", "line 2"),
        ("4;2.000;64", "line 1"),
        ("4,64,128\nk,n,m\n128,64,8", "line 1"),
    ],
)
def test_a_bad_shapes_file_names_the_line(text, cause):
    Path("shapes.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_shapes(task, "shapes.csv")


@pytest.mark.parametrize("header", ["", "n;scale;causal\n"])
def test_a_shapes_file_keeps_floats_flags_and_ranges(header):
    own = Task("own", ("n", "scale", "causal"), print, print, [Variant("only", print)])
    Path("shapes.csv").write_text(f"{header}128;1.0;FALSE\n1..64;0.5;True\n")
    assert list(map(str, read_shapes_and_ranges(own, "shapes.csv"))) == ["128,1.0,False", "1..64,0.5,True"]
    with pytest.raises(InputError, match="only `run` takes ranges"):
        read_shapes(own, "shapes.csv")
