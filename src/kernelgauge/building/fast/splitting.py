"""Splits a CUDA file into a device half for nvcc and a host half for the C++ compiler.

The device half has the kernels and what they name, and so gets nvcc's launch stubs. The host half
has the rest, with each kernel as a declaration. The linker joins them by mangled name.

Leaving something out of a half mostly ends in a compile error, and so in the ordinary build. The
checks here are for the cases in which a name would mean something else instead.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from kernelgauge.building.fast.declarations import (
    BRACKETS,
    KERNEL_ATTRIBUTES,
    Declaration,
    Macros,
    closing,
    declarations,
    place,
)
from kernelgauge.building.fast.launches import with_plain_launches
from kernelgauge.building.fast.tokens import (
    CONTINUES_CONDITION,
    OPENS_CONDITION,
    Declined,
    Token,
    names_in,
    spelled,
    tokenize,
)

TORCH_NAMESPACES = {"torch", "at", "c10"}
_BINDING_NAMESPACES = TORCH_NAMESPACES | {"py", "pybind11", "tvm"}
LIBRARY_NAMESPACES = _BINDING_NAMESPACES | {"std", "functional", "caffe2"}
_DEVICE_NAMESPACES = {"nvcuda", "wmma", "cooperative_groups", "cub", "cuda"}
TORCH_ON_DEVICE = {
    *("Half", "BFloat16", "acc_type", "opmath_type", "RestrictPtrTraits", "DefaultPtrTraits"),
    *("PackedTensorAccessor32", "PackedTensorAccessor64", "GenericPackedTensorAccessor"),
}
"""What device code may use of torch's. The device half gets these from small headers."""
_ON_DEVICE = {"__device__", "__constant__", "__shared__"}
_CONSTANT = {"constexpr", "consteval", "concept", "typedef", "using", "namespace"}
_INLINE = {"static", "inline", "constexpr", "template", "__forceinline__", "__inline__"}
# nvcc gives host code overloads of these that the C++ library lacks.
_CUDA_MATH = {"exp10", "sincos", "j0", "j1", "jn", "y0", "y1", "yn", "copysign"}
_CUDA_MATH |= {"rsqrt", "sinpi", "cospi"}
# GCC accepts calls of these in a constant expression, and nvcc may reject them.
_FOLDED = re.compile(
    r"(a?(sin|cos|tan)h?|atan2|exp(2|m1)?|log(2|10|1p)?|pow|sqrt|cbrt|hypot|erfc?|[lt]gamma"
    r"|f(abs|min|max|mod|ma)|floor|ceil|l*round|trunc)[fl]?|strlen"
)
TEMPLATE_ATTRIBUTE, TEMPLATE_BODY = "KERNELGAUGE_TEMPLATE_ATTRIBUTE", "KERNELGAUGE_TEMPLATE_BODY"
"""The host half's macros for a kernel template's attribute and body. Set both with -D."""
_HIDDEN = '__attribute__((visibility("hidden")))'  # so that a missing definition fails the link


class Split:
    """Raises Declined unless the halves mean what the whole does. `tag` is unique to the file."""

    def __init__(self, tokens: Sequence[Token], tag: str) -> None:
        self._tag, self.macros = tag, Macros(tokens)
        self._all = list(declarations(tokens))
        self._code = [each for each in self._all if not each.is_structure]
        self._heads = {each: self.macros.reach(each.head) for each in self._code}
        self._kernels = [each for each in self._code if "__global__" in self._heads[each]]
        self._shared = [each for each in self._code if self._is_shared(each)]
        others = [each for each in self._code if each not in self._kernels + self._shared]
        self._device_only = [each for each in others if self._heads[each] & _ON_DEVICE]
        self._host_only = [each for each in others if each not in self._device_only]
        self._check_macros(tokens)
        self._check_kernels()
        self._check_namespaces()

        roots = [each for each in self._shared if self._belongs_on_device(each)]
        self._on_device = self._closure([*self._kernels, *self._device_only, *roots], ())
        self.host = [*self._host_half(), *self._clashes_with_std(tokens)]
        self.device([])  # so that it declines before anything is compiled

    @property
    def templates(self) -> set[str]:
        """The kernels whose instances only the compiled host half can tell."""
        return {each.names[-1] for each in self._kernels if "template" in each.head}

    @property
    def private_kernels(self) -> set[str]:
        """Those that nvcc would keep apart from another file's of the same name."""
        return {each.names[-1] for each in self._kernels if _INLINE & self._heads[each]}

    @property
    def inline_functions(self) -> set[str]:
        inline = (each for each in self._code if _INLINE & self._heads[each])
        return {name for each in inline if each.is_function for name in each.names}

    def device(self, instances: Sequence[str]) -> list[Token]:
        """`instances` are expressions for the addresses of the kernel templates' instances."""
        text = "".join(
            f"void* kernelgauge_instance_{self._tag}_{number} = (void*){address};\n"
            for number, address in enumerate(instances)
        )
        ending = tokenize(text, "instances")
        kept, tokens = self._closure(self._on_device, names_in(ending)), []
        for each in self._all:
            if each.is_structure:
                tokens += self._structure(each)
            elif each in self._kernels:
                tokens += _without_linkage(each)
            elif each in kept:
                tokens += each.tokens
                if each in self._variables:
                    name = each.names[-1]
                    accessor = f"{self._accessor(name)} {{ return (void*)&{name}; }}"
                    tokens.append(tokens[-1].replaced(accessor))
            else:
                tokens += _lasting_directives(each.tokens)
        self._check_device(self.macros.expanded(tokens))
        return tokens + ending

    def _is_shared(self, each: Declaration) -> bool:
        """Whether it goes into either half that names it."""
        head = self._heads[each]
        if "__global__" in head:
            return False
        if head & _ON_DEVICE:
            return "__host__" in head
        if each.is_function:
            return bool(head & _CONSTANT)
        is_type = each.is_class and (each.tokens[-2].text == "}" or len(each.names) == 1)
        return bool(is_type or head & _CONSTANT or "const" in head)

    def _belongs_on_device(self, each: Declaration) -> bool:
        words = self.macros.reach(names_in(each.tokens))
        if _is_using_directive(each):
            if words & TORCH_NAMESPACES and "indexing" not in words:
                raise Declined("a namespace of torch's is used whole, which adds overloads")
            return not words & (_BINDING_NAMESPACES | {"ffi"})
        is_for_host = bool(words & _BINDING_NAMESPACES)
        return "__device__" in words or (
            not is_for_host and bool(words & _DEVICE_NAMESPACES or "operator" in each.names)
        )

    def _closure(self, roots: Iterable[Declaration], named: Iterable[str]) -> set[Declaration]:
        """The roots, and the shared declarations that they or `named` lead to."""
        kept, words = set[Declaration](), set(named)
        new = list(roots)
        while True:
            kept.update(new)
            words = self.macros.reach(words.union(*(names_in(each.tokens) for each in new)))
            new = [e for e in self._shared if e not in kept and not words.isdisjoint(e.names)]
            if not new:
                return kept

    def _host_half(self) -> Iterator[Token]:
        roots = self._host_only + [e for e in self._shared if self._is_host_root(e)]
        signatures = [token for kernel in self._kernels for token in kernel.tokens[: kernel.body]]
        kept = self._closure(roots, names_in(signatures))
        forms = {each: list(self._for_host(each)) for each in self._code if each in kept}
        named = self.macros.reach(names_in(token for form in forms.values() for token in form))
        self._variables = [e for e in self._device_only if _is_variable(e) and e.names[-1] in named]
        self._check_host(forms)
        for each in self._all:
            if each.is_structure:
                yield from with_plain_launches(self._structure(each))
            elif each in self._kernels:
                yield from _kernel_declaration(each)
            elif each in self._variables:
                yield from self._variable_reference(each)
            elif each in forms:
                yield from with_plain_launches(forms[each])
            else:
                yield from _lasting_directives(each.tokens)

    def _clashes_with_std(self, tokens: Sequence[Token]) -> list[Token]:
        """Host code that fails to compile if a device declaration has a name that `std` has too.

        After `using namespace std`, the ordinary build finds such a name ambiguous. The device
        half would not, since it includes fewer headers.
        """
        if "using namespace std ;" not in " ".join(self.macros.expanded(tokens)):
            return []
        declaring = (each for each in self._on_device if not _is_using_directive(each))
        names = {name for each in declaring for name in each.names[-1:]} - {"operator"}
        inside = " ".join(f"namespace {name} {{}}" for name in sorted(names))
        return tokenize(f"namespace std {{ {inside} }}", "using namespace std")

    def _is_host_root(self, each: Declaration) -> bool:
        """No name leads to an operator or a using-directive. And no code may go uncompiled."""
        if _is_using_directive(each):
            return names_in(each.tokens).isdisjoint(_DEVICE_NAMESPACES)
        return each not in self._on_device or "operator" in each.names

    def _for_host(self, each: Declaration) -> Iterator[Token]:
        head = self.macros.reach(each.head)
        if each.is_class and each in self._shared:
            yield from self._without_device_bodies(each.tokens)
            return
        if "__device__" in head and each.body is not None and not head & _INLINE:
            # The device half defines it for the host as well.
            at = 2 if each.head[:2] == ["extern", '"C"'] else 0
            yield from (*each.tokens[:at], each.tokens[0].replaced("__attribute__((weak)) "))
            yield from each.tokens[at:]
        else:
            yield from each.tokens

    def _without_device_bodies(self, tokens: list[Token]) -> Iterator[Token]:
        """A class, in which members that only the device can call are declarations."""
        start = next((at for at, token in enumerate(tokens) if token.text == "{"), None)
        if start is None or "__device__" not in self.macros.reach(names_in(tokens)):
            yield from tokens
            return
        end = closing(tokens, start)
        yield from tokens[: start + 1]
        for member in declarations(tokens[start + 1 : end]):
            head = self.macros.reach(member.head)
            if member.is_class:
                yield from self._without_device_bodies(member.tokens)
            elif member.is_function and "__device__" in head and "__host__" not in head:
                if "constexpr" in head:
                    yield from member.tokens
                    continue
                for token in _as_declaration(member):
                    is_space = "__device__" in self.macros.reach([token.text])
                    yield token.replaced(f"{_HIDDEN} {token.text}") if is_space else token
            else:
                yield from member.tokens
        yield from tokens[end:]

    def _variable_reference(self, each: Declaration) -> Iterator[Token]:
        """Calls such as cudaMemcpyToSymbol know a device variable by the address of nvcc's copy."""
        name, kind = each.names[-1], f"kernelgauge_type_{each.names[-1]}"
        yield each.tokens[0].replaced("typedef")
        for token in each.tokens:
            if token.text in ("=", ";"):
                break
            if token.text not in _ON_DEVICE | {"static"}:
                yield token.replaced(kind) if token.text == name else token
        accessor = self._accessor(name)
        call = accessor.rpartition(" ")[2]
        yield each.tokens[0].replaced(f"; {accessor}; static {kind}& {name} = *({kind}*){call};")

    def _accessor(self, variable: str) -> str:
        return f"{_HIDDEN} void* kernelgauge_address_{self._tag}_{variable}()"

    def _structure(self, each: Declaration) -> list[Token]:
        if spelled(each.tokens).replace(" ", "") != "namespace{":
            return each.tokens
        # Kernels need external linkage. Demanglers print this name as "(anonymous namespace)".
        return [each.tokens[0].replaced(f"inline namespace _GLOBAL__N{self._tag} {{")]

    def _check_macros(self, tokens: Sequence[Token]) -> None:
        for name, body in self.macros.bodies.items():
            words = [token.text for token in body]
            if any(words.count(start) != words.count(end) for start, end in BRACKETS.items()):
                raise Declined(f"the macro {name} has unpaired brackets")
        for each in self._code:
            for name in sorted(self.macros.bodies.keys() & set(each.head)):
                is_whole = each.head in ([name], ["template", name])
                if is_whole or self.macros.reach([name]) & {"{", ";", "__global__"}:
                    raise Declined(f"the macro {name} makes declarations")
        names = names_in(tokens)
        for token in tokens:
            if switch := re.match(r"(?:define|undef) (\w*CUDA_NO_\w+)", spelled(token.words)):
                raise Declined(f"it changes {switch[1]}, which torch's headers have read by then")
        if "__managed__" in names:
            raise Declined("it has a __managed__ variable")
        pastes = any(token.text == "##" for body in self.macros.bodies.values() for token in body)
        if pastes and "__LINE__" in names:
            raise Declined("a macro may make names from __LINE__")

    def _check_kernels(self) -> None:
        for each in self._kernels:
            if not each.is_function or "typedef" in each.head:
                raise Declined(f"__global__ at {place(each.tokens[0])} is not on a function")
        defined = {each.names[-1] for each in self._kernels if each.body is not None}
        if undefined := self.templates - defined:
            raise Declined(f"the kernel template {min(undefined)} is defined elsewhere")

    def _check_namespaces(self) -> None:
        for words in ([token.text for token in each.tokens] for each in self._all):
            if words[0] == "namespace" and words[-1] == "{" and words[1] in TORCH_NAMESPACES:
                raise Declined(f"it has code in the namespace {words[1]}, which adds overloads")

    def _check_device(self, words: list[str]) -> None:
        # A function of tensors is no candidate for a kernel's call, but it can hide others.
        hidden = {
            name
            for each in self._host_only
            if each.is_function and (each.is_nested or not _takes_tensors(each))
            for name in each.names
        }
        if "operator" in hidden:
            raise Declined("it defines an operator for the host alone")
        for before, word, after, member in _windows(words):
            if word in hidden and after in ("(", "<") and before not in (".", "->"):
                raise Declined(f"device code may call the host function {word}")
            if word in _BINDING_NAMESPACES and after == "::" and member not in TORCH_ON_DEVICE:
                raise Declined(f"device code uses {word}::{member}")

    def _check_host(self, forms: dict[Declaration, list[Token]]) -> None:
        """nvcc rejects host code that calls device code, and the C++ compiler would not."""
        for each in self._host_only:
            if spaces := self.macros.reach(names_in(each.tokens)) & {*_ON_DEVICE, "__global__"}:
                raise Declined(f"host code at {place(each.tokens[0])} has {min(spaces)} in it")
        kernels = {each.names[-1] for each in self._kernels}
        for_device = {n for each in self._device_only if each.is_function for n in each.names}
        for_host = {n for each in forms if each.is_function for n in each.names}
        if "operator" in for_device & for_host:
            raise Declined("some operators are for the device alone, and some are not")
        bodies = (form[each.body or 0 :] for each, form in forms.items() if _has_code(each))
        words = self.macros.expanded(token for body in bodies for token in body)
        for at, (before, word, after, _) in enumerate(_windows(words)):
            if before in (".", "->") or (before == "::" and words[at - 2] in LIBRARY_NAMESPACES):
                continue
            following = words[_after_template_arguments(words, at + 1) :][:1]
            if word in for_device - {"operator"}:
                raise Declined(f"host code names the device function {word}")
            if word in kernels and following == ["("] and word not in for_host:
                raise Declined(f"the kernel {word} is called without <<<>>>")
            if word in for_host and following == ["<<<"]:
                raise Declined(f"the host function {word} is launched")
            if word in _CUDA_MATH and after == "(":
                raise Declined(f"host code calls {word}, which nvcc overloads")
        self._check_constants(self.macros.expanded(t for form in forms.values() for t in form))

    def _check_constants(self, words: list[str]) -> None:
        for at, word in enumerate(words):
            if word in ("constexpr", "static_assert") and words[at - 1] != "if":
                statement = itertools.takewhile(";".__ne__, words[at:])
                if folded := sorted(filter(_FOLDED.fullmatch, self.macros.reach(statement))):
                    raise Declined(f"a constant on the host comes from {folded[0]}")


def _windows(words: list[str]) -> Iterator[tuple[str, str, str, str]]:
    """Each word, with the one before it and the two after it."""
    padded = ["", *words, "", ""]
    return zip(padded, words, padded[2:], padded[3:], strict=False)


def _after_template_arguments(words: list[str], at: int) -> int:
    if words[at : at + 1] != ["<"]:
        return at
    depth = 0
    for end in range(at, len(words)):
        depth += (words[end] == "<") - (words[end] == ">")
        if not depth or words[end] == ";":
            return end + 1
    return len(words)


def _has_code(each: Declaration) -> bool:
    return each.body is not None or not each.is_function


def _is_using_directive(each: Declaration) -> bool:
    return each.head[:2] == ["using", "namespace"]


def _is_variable(each: Declaration) -> bool:
    """A single one, that the host may write to."""
    unsupported = {"const", "constexpr", "template", "extern", "__shared__"}
    is_plain = not (each.is_function or each.is_class) and unsupported.isdisjoint(each.head)
    return is_plain and len(set(each.names)) == 1


def _takes_tensors(function: Declaration) -> bool:
    words = [token.text for token in function.tokens[: function.body]]
    return not {"Tensor", "TensorView"}.isdisjoint(words[words.index("(") :])


def _lasting_directives(tokens: Sequence[Token]) -> list[Token]:
    """The directives of code that is left out, if any of them has an effect beyond it."""
    directives = [
        token
        for token in tokens
        if token.words and not spelled(token.words).startswith(("pragma unroll", "pragma omp"))
    ]
    conditions = (*OPENS_CONDITION, *CONTINUES_CONDITION)
    return [] if all(token.directive in conditions for token in directives) else directives


def _as_declaration(function: Declaration) -> list[Token]:
    if function.body is None:
        return function.tokens
    head, body = function.tokens[: function.body], function.tokens[function.body :]
    return [*head, head[-1].replaced(";"), *_lasting_directives(body)]


def _without_linkage(kernel: Declaration) -> Iterator[Token]:
    for at, token in enumerate(kernel.tokens):
        is_in_head = kernel.body is None or at < kernel.body
        yield token.replaced("") if is_in_head and token.text in ("static", "inline") else token


def _kernel_declaration(kernel: Declaration) -> Iterator[Token]:
    if kernel.head[0] == "template" and kernel.tokens[1].text != "<":  # an explicit instantiation
        return
    tokens, at = _as_declaration(kernel), 0
    is_template = kernel.head[0] == "template" and kernel.tokens[2].text != ">"
    attributes = _HIDDEN
    if is_template and kernel.body is not None:
        attributes += f" {TEMPLATE_ATTRIBUTE}"
        tokens[kernel.body] = tokens[kernel.body].replaced(TEMPLATE_BODY)
    while at < len(tokens):
        token = tokens[at]
        if token.text in KERNEL_ATTRIBUTES and tokens[at + 1].text == "(":
            at = closing(tokens, at + 1)
        if token.text in {*KERNEL_ATTRIBUTES, "static", "inline", "__grid_constant__"}:
            token = token.replaced("")
        yield token.replaced(attributes) if token.text == "__global__" else token
        at += 1
