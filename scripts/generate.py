"""Writes the files that are made from the contracts. `--check` fails instead if one is stale."""

import argparse
import sys
from pathlib import Path

import metadata
import reference
import stub

from infini.cpp import headers

ROOT = Path(__file__).parent.parent
FILES = {
    "src/infini/ops.pyi": stub.text,
    "src/infini/torch_ops_metadata.json": metadata.text,
    "docs/operators.md": reference.text,
    "src/infini/cpp/generated_headers.txt": lambda: headers.text(stub.contracts()),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check, stale = parser.parse_args().check, False
    for name, make_text in FILES.items():
        path, text = ROOT / name, make_text()
        if not check:
            path.write_text(text, "utf-8")
        elif path.read_text("utf-8") != text:
            print(f"{name} is stale: run `make generate`", file=sys.stderr)
            stale = True
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
