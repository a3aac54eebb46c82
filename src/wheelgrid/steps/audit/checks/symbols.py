"""Whether each library will find the libraries and the symbols that it needs."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from wheelgrid.base.words import listing
from wheelgrid.model.findings import Finding, finding
from wheelgrid.steps.audit.known import PLATFORM, interface_has, is_python_symbol, library_stem
from wheelgrid.steps.audit.readers.contents import Contents
from wheelgrid.steps.audit.readers.demangle import demangle
from wheelgrid.steps.audit.readers.elf import Library
from wheelgrid.steps.audit.readers.exports import Provider, library_names, system_symbols

_MAX_EXPLAINED = 200
_MAX_OVERLOADS = 50
_NEW_STRING = "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >"
_OLD_STRING = "std::basic_string<char, std::char_traits<char>, std::allocator<char> >"


def check_symbols(wheel: Contents, framework: Provider | None, dependencies: Sequence[Provider]) -> Iterator[Finding]:
    scope = _Scope(wheel, framework, dependencies)
    for member, library in wheel.libraries.items():
        outside = [name for name in library.needed if not scope.has_library(name)]
        if missing := [name for name in outside if scope.should_have(name)]:
            message = f"{member} links {listing(missing)}, which is not in {scope.description}."
            yield finding("library-missing", message, member)
        unresolved = scope.unresolved(library)
        failed = [
            symbol
            for symbol in unresolved
            if framework and (not _may_come_from(outside, library, symbol) or scope.knows_namespace_of(symbol))
        ]
        if failed:
            yield from _explain(member, failed, scope)
        unchecked = sorted(set(unresolved) - set(failed))
        if not missing and (unchecked or outside):
            yield finding("symbols-unchecked", _why_unchecked(member, unchecked, outside, scope), member)


def _may_come_from(outside: list[str], library: Library, symbol: str) -> bool:
    """Whether a library that the audit cannot see may define the symbol."""
    if not symbol.startswith("_Z"):
        return bool(outside)
    # A library with symbol versions, such as libnuma, would have left its version on the symbol.
    return bool(set(outside) - {version.library for version in library.versions})


class _Scope:
    """Everything that a process which imports the wheel can draw on."""

    def __init__(self, wheel: Contents, framework: Provider | None, dependencies: Sequence[Provider]) -> None:
        self.framework = framework
        self.providers = [framework, *dependencies] if framework else list(dependencies)
        self.description = f"{framework.name + ', ' if framework else ''}the wheel or its dependencies"
        self._libraries = list(wheel.libraries.values())
        self._links: dict[str, Sequence[str]] = {
            **{member.rpartition("/")[2]: () for member in wheel.malformed},
            **{
                name: library.needed
                for member, library in wheel.libraries.items()
                for name in library_names(member, library)
            },
        }
        given = {provider.name for provider in self.providers}
        self._complete = all(need.marker or need.name in given for need in wheel.requirements)

    def has_library(self, name: str) -> bool:
        return (
            name in self._links
            or library_stem(name) in PLATFORM
            or name.startswith("libpython3")
            or any(name in provider.exports.libraries for provider in self.providers)
        )

    def should_have(self, name: str) -> bool:
        """Whether a library's absence is a fault. One like libibverbs.so.1 may be the system's."""
        return self.framework is not None and self._complete and name.endswith(".so")

    def unresolved(self, library: Library) -> list[str]:
        # A versioned symbol names the library that the linker found it in, whatever the CPU.
        symbols = {
            symbol
            for symbol, version in library.imports.items()
            if not is_python_symbol(symbol) and not (version and self._is_out_of_sight(version.library))
        }
        for own in self._libraries:
            symbols -= own.exports
        if symbols and self.framework:
            symbols = {symbol for symbol in symbols if symbol not in self.framework.exports}
        if symbols:
            interfaces = self._loaded_with(library) & PLATFORM
            symbols = {s for s in symbols if not any(interface_has(stem, s) for stem in interfaces)}
        if symbols:
            symbols -= system_symbols()
        return sorted(s for s in symbols if not any(s in provider.exports for provider in self.providers))

    def _is_out_of_sight(self, name: str) -> bool:
        return library_stem(name) in PLATFORM or not self.has_library(name)

    def _loaded_with(self, library: Library) -> set[str]:
        """The stems of what a library links, directly or through the wheel and the framework."""
        links = {**(self.framework.exports.libraries if self.framework else {}), **self._links}
        seen: set[str] = set()
        waiting = list(library.needed)
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                waiting.extend(links.get(name, ()))
        return set(map(library_stem, seen))

    def knows_namespace_of(self, symbol: str) -> bool:
        """Whether the symbol is in one of the framework's C++ namespaces."""
        match = re.match(r"_Z(?:T[VIS])?NK?([0-9]{1,3})", symbol)
        if not match or not self.framework:
            return False
        namespace = symbol[match.start(1) : match.end() + int(match[1])]
        return any(self.framework.exports.starting_with(f"_ZN{namespace}"))

    def overloads(self, symbol: str) -> list[str]:
        """Symbols of the same name, whatever their parameters and ABI tags."""
        if not (prefix := _name_prefix(symbol)):
            return []
        own = (s for library in self._libraries for s in library.exports if s.startswith(prefix))
        offered = (provider.exports.starting_with(prefix) for provider in self.providers)
        return [found for source in (sorted(own), *offered) for found in islice(source, _MAX_OVERLOADS)]


def _name_prefix(symbol: str) -> str | None:
    """A mangled name up to the end of its plain qualified name: _ZN3phi4name of _ZN3phi4nameB5cxx11Ev."""
    if not (start := re.match(r"_Z(N[KRO]*)?(?=[0-9])", symbol)):
        return None
    end = start.end()
    while length := re.match(r"[0-9]{1,4}", symbol[end : end + 4]):
        end += length.end() + int(length[0])
        if not start[1]:
            break
    constructor = start[1] and re.match(r"[CD][0-9]", symbol[end : end + 2])
    return symbol[: end + 2 if constructor else end]


def _explain(member: str, symbols: list[str], scope: _Scope) -> Iterator[Finding]:
    overloads = {symbol: scope.overloads(symbol) for symbol in symbols[:_MAX_EXPLAINED]}
    names = demangle(sorted({*symbols, *(found for group in overloads.values() for found in group)}))
    other_abi = [
        symbol
        for symbol, group in overloads.items()
        if any(
            ("cxx11" in found) != ("cxx11" in symbol) and _without_abi(names[found]) == _without_abi(names[symbol])
            for found in group
        )
    ]
    if other_abi:
        built = int("cxx11" in other_abi[0])
        yield finding(
            "cxx-abi",
            f"{member} was compiled for another C++ ABI than the library that defines "
            f"{listing((_short(names[symbol]) for symbol in other_abi), 3)}. "
            f"Compile it with -D_GLIBCXX_USE_CXX11_ABI={1 - built}.",
            member,
        )
    if rest := sorted(set(symbols) - set(other_abi)):
        message = f"{member} needs {listing(_short(names[s]) for s in rest)}: not defined in {scope.description}."
        similar = [
            names[found]
            for symbol in rest
            for found in overloads.get(symbol, ())
            if names[found].partition("(")[0] == names[symbol].partition("(")[0]
        ]
        if similar:
            message += f" There is {_short(similar[0])}, so it may be built against another version."
        yield finding("undefined-symbol", message, member)


def _short(name: str) -> str:
    return name.replace(_NEW_STRING, "std::string").replace(_OLD_STRING, "std::string")[:300]


def _without_abi(name: str) -> str:
    plain = name.replace(_NEW_STRING, "std::string").replace(_OLD_STRING, "std::string")
    return re.sub(r"\[abi:cxx11\]|__cxx11::| ", "", plain)


def _why_unchecked(member: str, symbols: list[str], outside: list[str], scope: _Scope) -> str:
    reasons = [] if scope.framework else ["no framework was given"]
    if outside:
        reasons.append(f"it links {listing(outside)}, which must come from elsewhere")
    examples = listing(map(_short, [*demangle(symbols[:2]).values(), *symbols[2:]]), 2)
    return f"{member}: {examples or 'some symbols'} could not be checked, as {' and '.join(reasons)}."
