"""The splitter, on text alone. test_fast.py has what compilers make of it."""

import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgauge.building.fast.declarations import declarations
from kernelgauge.building.fast.flags import read_command
from kernelgauge.building.fast.headers import binding_headers
from kernelgauge.building.fast.splitting import Split
from kernelgauge.building.fast.tokens import Declined, render, renumbered, tokenize, with_headers

# Each is valid anywhere in a body, and has something that looks like its end or like a launch.
STATEMENTS = st.sampled_from([
    "int a = 1;", "{ }", "// } <<< \\\n }", "/* { \n __global__ */", "f('}', '\\'', \"\\\"{\");", "\n\n",
    'g(R"x( )" }\n #if )x");', "a = 1'000 >> 2;", "\n#pragma unroll\n", "a = b -\\\n- c;", "a = b - -c;",
    "\n#if 1\n{ a(); }\n#else\nb();\n#endif\n", "v<v<int>> w;", "[&] { return 1; }();", "a\\\nb();",
])  # fmt: skip
BODIES = st.lists(STATEMENTS, max_size=5).map("\n".join)
FORMS = {
    "device": [
        "__global__ void NAME(float* x) { BODY\n}",
        "template <class T, int N = (1 > 2)> static __global__ void __launch_bounds__(64) NAME(T x) { BODY\n}",
        "namespace { __device__ __forceinline__ auto NAME(int x = 1) -> int { BODY\n} }",
        'extern "C" { __global__ void NAME() { BODY\n} }',
        "struct NAME { int n; __device__ NAME() : n{1} { BODY\n} };",
    ],
    "host": [
        "torch::Tensor NAME(torch::Tensor x) { BODY\n}",
        "namespace a::b { static std::function<void(int)> NAME() noexcept { BODY\n} }",
        "auto NAME = [] { BODY\n};",
        "struct NAME { torch::Tensor t; void operator()() const { BODY\n} };",
    ],
}
PARTS = st.lists(
    st.tuples(st.sampled_from([(s, f) for s, forms in FORMS.items() for f in forms]), BODIES, BODIES),
    min_size=1,
    max_size=6,
)  # fmt: skip


def source_of(parts, edited=False):
    return "\n".join(
        form.replace("NAME", f"name{at}").replace("BODY", f"{side}{at}();\n{new if edited and side == 'device' else old}")
        for at, ((side, form), old, new) in enumerate(parts)
    )  # fmt: skip


def split(source):
    return Split(tokenize(source, "k.cu"), "0")


def words(tokens):
    return " ".join(token.text for token in tokenize(render(tokens), "") if not token.words)


@given(PARTS)
def test_each_body_is_in_its_own_half_and_in_no_other(parts):
    tokens = tokenize(source_of(parts), "k.cu")
    assert [token for each in declarations(tokens) for token in each.tokens] == tokens
    halves = Split(tokens, "0")
    for side, half in (("host", halves.host), ("device", halves.device([]))):
        expected = [f"{side}{at}" for at, ((of, _), *_) in enumerate(parts) if of == side]
        assert re.findall(r"\b(?:host|device)\d+", words(half)) == expected


@given(PARTS)
def test_no_edit_of_device_code_shows_in_the_host_half(parts):
    before, after = (split(source_of(parts, edited)).host for edited in (False, True))
    assert render(renumbered(before)[0]) == render(renumbered(after)[0])


@given(st.lists(STATEMENTS | st.just("__LINE__"), max_size=12))
def test_the_preprocessor_makes_the_same_of_rendered_tokens(statements):
    def preprocessed(text):
        done = subprocess.run(["c++", "-xc++", "-E", "-P", "-"], input=text, text=True, capture_output=True, check=True)  # fmt: skip
        return done.stdout.split()

    source = "\n".join(statements) + "\n"
    assert preprocessed(render(tokenize(source, "k.cu"))) == preprocessed(source)


@pytest.mark.parametrize(
    ("launch", "plain"),
    [
        ("k<<<a, b>>>(x);", "kernelgauge::Launch{a,b}?(void)0:k(x);"),
        ("if (a) ; else ::n::k<v<(1 > 2)>><<<dim3{1, 2}, a >> 1>>>();", "if(a);elsekernelgauge::Launch{dim3{1,2},a>>1}?(void)0:::n::k<v<(1>2)>>();"),
        ("k<<<1, size<float>>>>();", "kernelgauge::Launch{1,size<float>}?(void)0:k();"),
    ],
)  # fmt: skip
def test_a_launch_becomes_a_call(launch, plain):
    assert words(split(f"void f() {{ {launch} }}").host).replace(" ", "") == f"voidf(){{{plain}}}"


KERNEL = "__global__ void k(float* x) { x[0] = g(x[1]); }\n"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (KERNEL + "void f() { k(nullptr); }", "k is called without <<<>>>"),
        ("template <class T> __global__ void k() {} void f() { k<int>(); }", "k is called without"),
        ("void h() {} void f() { h<<<1, 1>>>(); }", "host function h is launched"),
        ("__device__ float exp(short) { return 0; } float f(short s) { return exp(s); }", "names the device function exp"),
        ("float g(float) { return 1; }" + KERNEL, "may call the host function g"),
        ("namespace n { void g(torch::Tensor); " + KERNEL + "}", "may call the host function g"),
        ("using namespace at;" + KERNEL, "adds overloads"),
        ("__global__ void k(float* x) { x[0] = c10::cuda::compat::exp(1.f); }", "uses c10::cuda"),
        ("void f() { auto l = [] __device__ {}; }", "has __device__ in it"),
        ("float f(float x) { return exp10(x); }", "nvcc overloads"),
        ("#define ONE(T) template <> struct S<T> { int n; }\nONE(float);", "ONE makes declarations"),
        ("#define BEGIN namespace n {\n", "unpaired brackets"),
        ("void f() {\n#if A\nif (a) {\n#else\nif (b) {\n#endif\n}}", "do not pair up"),
        ("template <class T> __global__ void k(T);", "defined elsewhere"),
        ("__managed__ int n;", "__managed__"),
        ("namespace at::native { " + KERNEL + "}", "in the namespace at"),
        ("#undef __CUDA_NO_HALF_CONVERSIONS__\n", "changes __CUDA_NO_HALF"),
        ("void f() { constexpr float scale = 1 / sqrtf(64); }", "comes from sqrtf"),
        ("#define BITS std::log2(8)\nconstexpr int bits = BITS;", "comes from log2"),
        ("void f() { (*p)<<<1, 1>>>(); }", "unusual form"),
        ("void f() { k<<<1, 1", "do not pair up"),
    ],
)  # fmt: skip
def test_what_could_mean_something_else_is_declined(source, reason):
    with pytest.raises(Declined, match=reason):
        split(source)


@given(st.lists(st.sampled_from([*"(){}[]<>;,=:#\n", "<<<", ">>>", "::", "k", "__global__", "__device__", "template", "struct", "namespace", "operator", "#define", "#if", "#endif", "const", "using"]), max_size=14))  # fmt: skip
def test_any_text_is_split_or_declined(pieces):
    try:
        halves = split(" ".join(pieces))
    except Declined:
        return
    assert "<<<" not in [token.text for token in halves.host]


def test_a_specialisation_follows_its_template_and_a_macro_outlives_its_body():
    halves = split(
        "template <class T> struct Width { static const int n = 1; };\n"
        "template <> struct Width<float> { static const int n = 4; };\n"
        "struct Unused { torch::Tensor t; };\n"
        "template <class T> __global__ void k(T* x) {\n#define INNER 7\nx[Width<T>::n] = 0; }\n"
    )
    assert "n = 4" in words(halves.device([])) and "Unused" not in words(halves.device([]))
    assert "#define INNER 7" in render(halves.host)


def test_the_users_headers_are_inlined_once_at_their_own_lines():
    files = {"a.h": '#pragma once\n\nint in_a = __LINE__;\n#include "b.h"', "b.h": "auto in_b = __FILE__;"}  # fmt: skip
    source = '#include "a.h"\n#include "a.h"\nint last = __LINE__;'
    text = render(with_headers(source, "k.cu", lambda at: (at.header, files[at.header])))
    done = subprocess.run(["c++", "-xc++", "-E", "-P", "-"], input=text, text=True, capture_output=True, check=True)  # fmt: skip
    assert " ".join(done.stdout.split()) == 'int in_a = 3; auto in_b = "b.h"; int last = 3;'


@pytest.mark.parametrize(
    ("before", "is_declined"),
    [("#ifndef K_H\n#define K_H\n", False), ("#define N 8\n", True), ("#ifdef A\n", True)],
)
def test_nothing_may_change_what_a_bindings_header_declares(before, is_declined):
    tokens = tokenize(f"{before}#include <torch/types.h>\n#define LATER 1\n", "k.cu")
    if is_declined:
        with pytest.raises(Declined, match=r"torch/types\.h"):
            binding_headers(tokens)
    else:
        assert binding_headers(tokens) == ["torch/types.h"]


@pytest.mark.nvcc
def test_flags_reach_the_half_that_they_would_ordinarily_reach():
    given = "nvcc -O3 --use_fast_math -D A=1 -Xcompiler -fopenmp,-march=x86-64 -gencode arch=compute_90,code=sm_90"
    flags = read_command(given.split(), is_cuda=True)
    assert {"-O3", "-DA=1", "-fopenmp", "-march=x86-64"} <= {*flags.for_host()} & {*flags.for_device()}  # fmt: skip
    assert {"--use_fast_math", "-gencode=arch=compute_90,code=sm_90"} <= {*flags.for_device()} - {*flags.for_host()}  # fmt: skip
    for flag in ("-rdc=true", "--default-stream=per-thread", "-DA=1,B=2", "-Xcompiler=-fshort-enums", "-Werror"):  # fmt: skip
        with pytest.raises(Declined, match="not known to be safe"):
            read_command(["nvcc", flag], is_cuda=True)
