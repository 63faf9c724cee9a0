"""Writes docs/api.md from the docstrings: python tools/api.py"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fastrec
from fastrec.comparison import Comparison
from fastrec.explanation import Explanation

PAGE = Path(__file__).parent.parent / "docs" / "api.md"


def call(name: str, function: Any) -> str:
    """Its signature, without annotations."""
    signature = inspect.signature(function)
    own = (x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self")
    return name + str(inspect.Signature(list(own))).replace(
        "Filters(exclude=None, available=None, candidates=None)", "NO_FILTERS"
    )


def prose(thing: Any) -> str:
    """The entries under Args or Attributes become a list."""
    text = inspect.cleandoc(thing.__doc__ or "")
    text = re.sub(r"^(Args|Attributes|Returns):\n", r"\1:\n\n", text, flags=re.MULTILINE)
    head, mark, rest = (
        text.partition(":\n\n    ")
        if re.search("^(Args|Attributes|Returns):", text, re.MULTILINE)
        else (text, "", "")
    )
    rest = re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", "    " * bool(rest) + rest, flags=re.MULTILINE)
    return head + mark.rstrip(" ") + re.sub(r"^ {4,}", "  ", rest, flags=re.MULTILINE)


def entries(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}\n\n`{call(name, thing)}`\n\n{prose(thing)}"
    for key, member in vars(thing).items() if inspect.isclass(thing) else ():
        member = getattr(thing, key) if isinstance(member, classmethod) else member
        if inspect.isroutine(member) and member.__doc__ and not key.startswith("_"):
            yield f"**`{call('.' + key, member)}`** {prose(member)}"


def page() -> str:
    parts, shown = ["# API reference\n\nMade from the docstrings by `python tools/api.py`."], set()
    for module in (fastrec, fastrec.data, fastrec.ops, fastrec.nn, fastrec.optim, fastrec.models):
        parts.append(f"## {module.__name__}")
        things = {
            name: getattr(module, name)
            for name in getattr(module, "__all__", ["Adagrad", "LazyAdam"])
        }
        things |= {x.__name__: x for x in (Comparison, Explanation) if module is fastrec}
        for name, thing in things.items():
            if (inspect.isclass(thing) or inspect.isfunction(thing)) and thing not in shown:
                shown.add(thing)
                parts += entries(name, thing)
    return "\n\n".join(part.rstrip() for part in parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
