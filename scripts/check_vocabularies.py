"""Check the tokenizers that are built from GGUF files against llama.cpp's vocabulary tests.

Give it the folder `models` of llama.cpp's source. Each `NAME.gguf` there has texts in `NAME.gguf.inp`, and their ids in
`NAME.gguf.out`. A vocabulary may be refused; the exit status is 1 if one that is accepted gives other ids.
"""

import argparse
import sys
from pathlib import Path

import tilewright as tw
from tilewright.quantization.checkpoints.gguf.reading import tokenizer_files
from tilewright.runtime.text.tokenizer import Tokenizer

SEPARATOR = "\n__ggml_vocab_test__\n"


def count_failures(path: Path) -> int:
    """Encode the texts of one vocabulary and decode them again, and print each difference."""
    try:
        backend = Tokenizer(tokenizer_files(path)).new_backend()
    except tw.InputError as error:
        print(f"refused: {error}")
        return 0
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    failures = 0
    for text, line in zip(texts, lines, strict=True):
        expected = [int(token) for token in line.split()]
        ids, decoded = backend.encode(text, add_special_tokens=False).ids, backend.decode(expected)
        if ids != expected or decoded != text:
            failures += 1
            print(f"  {text!r} gives {ids} in place of {expected}, which decodes to {decoded!r}")
    print(f"{path.name}: {len(texts) - failures} of {len(texts)} texts")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    paths = [path.with_suffix("") for path in sorted(folder.glob("*.gguf.inp"))]
    if not paths:
        parser.error(f"{folder} has no .gguf.inp file")
    sys.exit(1 if sum(map(count_failures, paths)) else 0)


if __name__ == "__main__":
    main()
