"""One source file on the fast path: from its tokens to its objects."""

import functools
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelgauge.building.fast import headers
from kernelgauge.building.fast.declarations import Macros, declarations
from kernelgauge.building.fast.flags import Flags
from kernelgauge.building.fast.preparing import BINDER, SLIM, TENSORS, Prepared
from kernelgauge.building.fast.splitting import TEMPLATE_ATTRIBUTE, TEMPLATE_BODY, Split
from kernelgauge.building.fast.steps import FEWER_COLLECTIONS, INCLUDE, Steps
from kernelgauge.building.fast.tokens import (
    Declined,
    Token,
    flattened,
    names_in,
    render,
    renumbered,
    spelled,
)

MODULE = "kernelgauge_extension"
"""Every module is compiled under this name. It gets its own when it is linked."""

# The host half that is linked only declares its kernel templates.
_DECLARING = [f"-D{TEMPLATE_ATTRIBUTE}=", f"-D{TEMPLATE_BODY}=;"]
# A second compile gives them empty bodies, so that its symbols list the instantiations for nvcc.
# With `used`, GCC keeps those in dead branches too, as the ordinary build does.
_DEFINING = [f"-D{TEMPLATE_ATTRIBUTE}=__attribute__((used))", f"-D{TEMPLATE_BODY}={{}}"]

# torch/extension.h declares these, and a stand-in would lack them or find ATen's instead.
_WHOLE_FRONTEND = re.compile(
    r"\btorch :: (nn|autograd|fft|special|linalg|nested|sparse|optim|data|jit|mps|xpu|serialize"
    r"|python|profiler|manual_seed|save|load)\b|\bnamespace (\w+ = )?torch ;"
)


class Unit:
    """A CUDA file with a binding's headers has two halves. Any other file is compiled whole."""

    def __init__(self, tokens: list[Token], flags: Flags, tag: str, module: str) -> None:
        self.flags, self._tag = flags, tag
        self.tokens, self.module = _with_module_renamed(tokens, module)
        if "TORCH_EXTENSION_NAME" in names_in(self.tokens):
            flags.macros.append(f"-DTORCH_EXTENSION_NAME={module}")
        self.binding = headers.binding_headers(tokens)
        self.split: Split | None = None
        if flags.nvcc and self.binding:
            for name in headers.headers_in(tokens):
                kinds = (headers.BINDING, headers.DEVICE_ONLY, headers.ON_BOTH_SIDES)
                if not any(kind.fullmatch(name) for kind in kinds):
                    raise Declined(f"host and device code may share {name}")
            self.split = Split(self.tokens, tag)
        self._host = self.split.host if self.split else self.tokens
        self.stand_in = self._lightest_stand_in()
        """What replaces torch/extension.h, if anything does."""
        self.is_prepared = True
        """It may use what is compiled once."""
        self.guest: Unit | None = None
        """A file of declarations and a module, which is compiled with this one's host half."""

    @property
    def has_tensors(self) -> bool:
        return any(name in headers.WITH_TENSORS for name in self.binding)

    def preparation(self) -> list[Prepared]:
        """Its precompiled header first."""
        if not (self.has_tensors and self.is_prepared):
            return []
        needed = [Prepared(SLIM if self.stand_in == SLIM else TENSORS, self.flags)]
        for unit in filter(None, (self, self.guest)):
            if unit.module and unit.stand_in == headers.LIGHT:
                needed.append(Prepared(BINDER, unit.flags))
        return needed

    def use_real_pybind11(self) -> None:
        self.guest = None
        if self.module and self.stand_in == headers.LIGHT:
            self.stand_in = SLIM

    def can_host(self, other: "Unit") -> bool:
        """Whether `other` means the same with its declarations inside its module's body.

        That saves one of the two compiles against torch's header, and neither sees the other.
        """
        mine, theirs = self.flags, other.flags
        if not (self.split and self.has_tensors and self.stand_in != SLIM and not self.module):
            return False
        if theirs.nvcc or not other.module or other.stand_in != headers.LIGHT:
            return False
        if mine.host_compiler.release != theirs.host_compiler.release:
            return False
        if mine.standard != theirs.standard or not {*theirs.macros} <= {*mine.macros}:
            return False
        if any(name not in headers.WITH_TENSORS for name in other.binding):
            return False
        *rest, module = declarations(other.tokens)
        return (
            module.head == ["PYBIND11_MODULE"]
            and self.split.inline_functions.isdisjoint(names_in(other.tokens))
            and all(
                (each.is_function and each.body is None and "extern" not in each.head)
                or spelled(each.tokens) == ";"
                or each.tokens[0].header in (*headers.WITH_TENSORS, "vector", "tuple", "string")
                for each in rest
            )
        )

    def objects(self, steps: Steps, versions: str) -> list[Path]:
        """The host's come first, so that the linker prefers their inline functions."""
        compile_ = functools.partial(self._object, steps, versions)
        if self.flags.nvcc and not self.split:
            return [compile_(render(self.tokens), self.flags.for_device())]
        prepared = [functools.partial(each.file, steps) for each in self.preparation()]
        real = functools.cache(lambda: self._real(self.binding, steps))

        def host(templates: list[str] = _DECLARING) -> Path:
            header = ["-include", str(prepared[0]())] if prepared else []
            command = [*self.flags.for_host(), f"-I{INCLUDE}", FEWER_COLLECTIONS, *header]
            # nvcc rejects narrowing in a std::initializer_list, where GCC only warns.
            command += ["-Werror=narrowing", *templates] if self.split else []
            return compile_(self._host_source(real), command)

        def device() -> list[Path]:
            self._check_host_macros(real, steps)
            if not self.split:
                return []
            instances = self._instances(host(_DEFINING), steps) if self.split.templates else []
            source = self._device_source(instances, real(), steps)
            return [compile_(source, self.flags.for_device())]

        others, own, *binders = steps.together(device, host, *prepared[1:])
        return [own, *others, *binders]

    def line_function(self) -> str:
        """For the link: from the host half's line numbers to the user's."""
        if not self.split:
            return ""
        lines = ",".join(map(str, renumbered(self._host)[1]))
        return (
            f"int kernelgauge_line_{self._tag}(int at) {{ static const int lines[] = {{{lines}}};"
            " return at < int(sizeof lines / sizeof *lines) ? lines[at] : at; }\n"
        )

    def _object(self, steps: Steps, versions: str, source: str, command: list[str]) -> Path:
        compilers = [self.flags.host_compiler.version, self.flags.nvcc and self.flags.nvcc.version]
        return steps.object_of(source, command, [compilers, versions])

    def _lightest_stand_in(self) -> str | None:
        words = " ".join(token.text for token in flattened(self._host))
        if not {*headers.EXTENSION} & {*self.binding} or _WHOLE_FRONTEND.search(words):
            return None
        includes_pybind11 = any(re.search("pybind|python", name) for name in self.binding)
        is_named = re.search(r"\b(py|pybind11|PYBIND11_(?!MODULE)\w+|HANDLE_TH_ERRORS)\b", words)
        return SLIM if includes_pybind11 or is_named else headers.LIGHT

    def _host_header(self, name: str) -> str:
        return self.stand_in if self.stand_in and name in headers.EXTENSION else name

    def _host_source(self, real: Callable[[], headers.Survey]) -> str:
        """A kernel's body leaves no trace in it, not even in the numbers of its lines."""
        tokens = renumbered(self._host)[0] if self.split else self._host
        last = max((at for at, token in enumerate(tokens) if token.header), default=0)
        changed = []
        for at, token in enumerate(tokens):
            if self.split and headers.DEVICE_ONLY.fullmatch(token.header):
                changed.append(token.replaced(""))
            elif self._host_header(token.header) != token.header:
                changed.append(token.replaced(f"\n#include <{self.stand_in}>\n"))
            else:
                changed.append(token)
            if self.split and at == last:
                changed.append(token.replaced(self._after_headers(names_in(tokens), real)))
        if not self.split:
            return render(changed)
        guest = self.guest._as_guest() if self.guest else ""
        return guest + headers.includes([headers.CUDA_HOST]) + render(changed)

    def _after_headers(self, names: set[str], real: Callable[[], headers.Survey]) -> str:
        needed = headers.number_formats(names, real)
        if "RestrictPtrTraits" in names:
            needed.append("kernelgauge_restrict.h")
        line = f"kernelgauge_line_{self._tag}"
        return (
            f'\n{headers.includes(needed)}extern "C" int {line}(int = __builtin_LINE());\n'
            f"#undef __LINE__\n#define __LINE__ ::{line}()\n"
        )

    def _as_guest(self) -> str:
        *rest, module = declarations(self.tokens)
        assert module.body is not None, "a module has a body"
        inside = [token for each in rest if not each.is_structure for token in each.tokens]
        head, body = module.tokens[: module.body + 1], module.tokens[module.body + 1 :]
        return headers.includes(["kernelgauge_module.h"]) + render([*head, *inside, *body])

    def _device_source(self, instances: Sequence[str], real: headers.Survey, steps: Steps) -> str:
        assert self.split, "only a split file has a device half"
        whole = self.split.device(instances)
        words = set(self.split.macros.expanded(whole))
        tokens = headers.for_device(whole, words, real)
        source = render(tokens)
        ours = headers.survey(headers.always_on_device(real), self.flags, True, steps)
        if headers.differing_macros(words, real, ours):
            included = re.findall(r'^\s*#include\s*[<"](.+)[>"]$', source, re.MULTILINE)
            self._check_exactly(words, included, True, steps)
        return source

    def _check_host_macros(self, real: Callable[[], headers.Survey], steps: Steps) -> None:
        if not (self.split or self.stand_in):
            return
        words = set(Macros(self.tokens).expanded(self._host))
        start = [headers.CUDA_HOST] if self.split else []
        ours = headers.survey(
            [*start, *map(self._host_header, self.binding)], self.flags, False, steps
        )
        if headers.differing_macros(words, real(), ours):
            included = map(self._host_header, headers.headers_in(self._host))
            start += headers.number_formats(words, real)
            start += [name for name in included if not headers.DEVICE_ONLY.fullmatch(name)]
            self._check_exactly(words, start, False, steps)

    def _check_exactly(
        self, words: set[str], included: list[str], on_device: bool, steps: Steps
    ) -> None:
        """With all of the file's headers. Most files need only the surveys that they share."""
        real = self._real(headers.headers_in(self.tokens), steps)
        ours = headers.survey(included, self.flags, on_device, steps)
        if differing := headers.differing_macros(words, real, ours):
            raise Declined(f"the macro {min(differing)} would have another meaning")

    def _real(self, included: list[str], steps: Steps) -> headers.Survey:
        return headers.survey(included, self.flags, self.flags.nvcc is not None, steps)

    def _instances(self, host: Path, steps: Steps) -> list[str]:
        assert self.split, "only a split file has kernels"
        found = []
        for symbol in symbols_of(host, "--defined-only", steps):
            parts = re.fullmatch(r"void ((?:\w+::)*(\w+)<.*>)(\(.*\))", symbol)
            if parts and parts[2] in self.split.templates:
                found.append(f"static_cast<void (*){parts[3]}>(&::{parts[1]})")
        return found


def symbols_of(file: Path, which: str, steps: Steps) -> list[str]:
    """Demangled, and as code outside any unnamed namespace would spell them.

    `which` is nm's option --defined-only or --undefined-only.
    """
    with tempfile.TemporaryDirectory() as scratch:
        listed = steps.run(["nm", which, "-C", str(file)], Path(scratch))
    return re.findall(r"(?m)^\w* +\w (.+)", listed.replace("(anonymous namespace)::", ""))


def _with_module_renamed(tokens: list[Token], module: str) -> tuple[list[Token], str | None]:
    """Also the name that the file's module is imported under, if it has one."""
    count = sum(token.text == "PYBIND11_MODULE" for token in flattened(tokens))
    places = [at + 2 for at, token in enumerate(tokens[:-2]) if token.text == "PYBIND11_MODULE"]
    if not count:
        return tokens, None
    if count > 1 or not places or tokens[places[0]].text in Macros(tokens).bodies:
        raise Declined("its module is not a single, plain PYBIND11_MODULE")
    at, name = places[0], tokens[places[0]].text
    renamed = [*tokens[:at], tokens[at].replaced(MODULE), *tokens[at + 1 :]]
    return renamed, module if name == "TORCH_EXTENSION_NAME" else name
