"""Runs llama.cpp's converter once for each argument, which is a JSON list of its own.

It is a process apart, as the converter has its own copy of the `gguf` package.
"""

import json
import sys

if __name__ == "__main__":
    import convert_hf_to_gguf
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows only published tokenizers
    for arguments in sys.argv[1:]:
        sys.argv[1:] = json.loads(arguments)
        convert_hf_to_gguf.main()
