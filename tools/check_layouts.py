"""Takes two of abidw's files, and checks that the second keeps each field and enum value.

abidiff overlooks every change to a struct that has also grown, and to the enums in it.
"""

import sys
from xml.etree import ElementTree


def facts_in(path: str) -> set[str]:
    root = ElementTree.parse(path)
    fields = {
        f"{struct.get('name')}.{field.get('name')} at bit {member.get('layout-offset-in-bits')}, "
        f"of type {field.get('type-id')}"
        for struct in root.iter("class-decl")
        for member in struct.iter("data-member")
        for field in member
    }
    values = {f"{one.get('name')} = {one.get('value')}" for one in root.iter("enumerator")}
    return {fact for fact in fields | values if fact.lower().startswith("halay_")}


if __name__ == "__main__":
    lost = sorted(facts_in(sys.argv[1]) - facts_in(sys.argv[2]))
    sys.exit("\n".join(f"no longer true: {fact}" for fact in lost) or 0)
