"""Takes abidw's dumps of the released and the current library, and checks their compatibility.

abidiff cannot do this job. It overlooks every change to a struct that has also grown, and to the
enums and functions that are reached through such a struct or through a private one.
"""

import sys
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element


class Interface:
    def __init__(self, path: str) -> None:
        self.root = ElementTree.parse(path)
        self.types = {node.get("id"): node for node in self.root.iter() if node.get("id")}

    def public(self, tag: str) -> Iterator[Element]:
        return (
            node for node in self.root.iter(tag) if "include/halay/" in node.get("filepath", "")
        )

    def signature(self, function: Element) -> str:
        *parameters, result = (self.type_of(part) for part in function)
        return f"({', '.join(parameters)}) -> {result}"

    def type_of(self, declaration: Element) -> str:
        """Spells the type out, because its id may change when the library's internals do."""
        if declaration.get("is-variadic"):
            return "..."
        node = self.types[declaration.get("type-id")]
        if node.tag == "function-type":
            return self.signature(node)
        if node.tag == "pointer-type-def":
            return f"{self.type_of(node)} *"
        if node.tag == "qualified-type-def":
            return f"{self.type_of(node)} const"
        return node.get("name") or f"{self.type_of(node)}[{node.get('size-in-bits')} bits]"

    def bits_of(self, declaration: Element) -> int:
        node = self.types[declaration.get("type-id")]
        if node.tag == "enum-decl":
            return self.bits_of(node[0])
        return int(node.get("size-in-bits", 0)) or self.bits_of(node)

    def versions(self) -> dict[str, set[str]]:
        names: dict[str, set[str]] = {}
        for symbol in self.root.iter("elf-symbol"):
            names.setdefault(symbol.attrib["version"], set()).add(symbol.attrib["name"])
        return names

    def guarantees(self) -> Iterator[str]:
        for function in self.root.iter("function-decl"):
            if function.get("elf-symbol-id"):
                yield function.attrib["elf-symbol-id"] + self.signature(function)
        for alias in self.public("typedef-decl"):
            yield f"{alias.get('name')} is {self.type_of(alias)}"
        for enum in self.public("enum-decl"):
            yield from (
                f"{one.get('name')} = {one.get('value')}" for one in enum.iter("enumerator")
            )
        for struct in self.public("class-decl"):
            for member in struct:
                yield (
                    f"{struct.get('name')}.{member[0].get('name')} is {self.type_of(member[0])}, "
                    f"at bit {member.get('layout-offset-in-bits')}"
                )

    def padded_structs(self) -> Iterator[str]:
        """A field added in a struct's final padding would not change its size."""
        for struct in self.public("class-decl"):
            end = int(struct[-1].attrib["layout-offset-in-bits"]) + self.bits_of(struct[-1][0])
            if struct[0][0].get("name") == "size" and end != int(struct.attrib["size-in-bits"]):
                yield struct.attrib["name"]


def violations(released: Interface, current: Interface) -> set[str]:
    versions = current.versions()
    return {
        *(
            f"no longer true: {guarantee}"
            for guarantee in set(released.guarantees()) - set(current.guarantees())
        ),
        *(f"{name} ends in padding" for name in current.padded_structs()),
        *(
            f"{name} is new, but is in the released node {version}"
            for version, names in released.versions().items()
            for name in versions.get(version, set()) - names
        ),
    }


if __name__ == "__main__":
    sys.exit("\n".join(sorted(violations(Interface(sys.argv[1]), Interface(sys.argv[2])))) or 0)
