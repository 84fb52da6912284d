"""In a process of its own: runs llama.cpp's converter, with what it needs to read today's checkpoints.

This is the only module that touches the converter's classes. It must not import `gguf`: the converter has its own.
"""

import importlib.util
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from hubtool.formats.gguf.converter_inputs import config_for_converter


def _refuse_the_network(event: str, arguments: object) -> None:
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise OSError("the converter may not use the network")


def _import_script(path: str) -> Any:
    sys.path.insert(0, str(Path(path).parent))
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


def _supply_config(base: Any) -> None:
    load, start = base.load_hparams, base.__init__

    def start_with_config(model: Any, *arguments: Any, hparams: Any = None, **named: Any) -> None:
        """Some of the converter's classes read config.json themselves."""
        start(model, *arguments, hparams=hparams and config_for_converter(hparams), **named)

    base.__init__ = start_with_config
    base.load_hparams = staticmethod(lambda *arguments, **named: config_for_converter(load(*arguments, **named)))


def _supply_pre_tokenizer(base: Any, name: str | None) -> None:
    """The converter knows a tokenizer by a hash of token ids, which any change to the vocabulary alters."""
    text_model = next(kind for kind in base.__subclasses__() if "get_vocab_base_pre" in vars(kind))
    look_up = text_model.get_vocab_base_pre

    def pre_tokenizer(model: Any, tokenizer: Any) -> str:
        with suppress(NotImplementedError):
            return str(look_up(model, tokenizer))
        if name is None:
            sys.exit("llama.cpp has no pre-tokenizer that splits text as this tokenizer does")
        return name

    text_model.get_vocab_base_pre = pre_tokenizer


def _types_in_f16(script: Any, arguments: list[str]) -> dict[str, str]:
    """Asks a dry run which tensors llama.cpp needs in float32, whatever the file's type."""
    types, writer = {}, sys.modules["gguf"].GGUFWriter
    add_tensor = writer.add_tensor

    def record(self: Any, name: str, tensor: Any, **options: Any) -> None:
        types[name] = options["raw_dtype"].name if options.get("raw_dtype") is not None else "F32"
        add_tensor(self, name, tensor, **options)

    writer.add_tensor = record
    sys.argv = [*arguments, "--outtype", "f16", "--dry-run"]
    try:
        script.main()
    except SystemExit as ending:  # which is how a dry run ends
        if ending.code:
            raise
    writer.add_tensor = add_tensor
    return types


def main(exchange: Path) -> None:
    request = json.loads(exchange.read_text())
    sys.addaudithook(_refuse_the_network)
    script = _import_script(request["script"])
    _supply_config(script.ModelBase)
    _supply_pre_tokenizer(script.ModelBase, request.get("pre_tokenizer"))
    arguments = [request["script"], request["folder"], "--outfile", request["output"], *request.get("flags", ())]
    types = _types_in_f16(script, arguments)
    sys.argv = [*arguments, "--outtype", "f32"]
    script.main()
    exchange.write_text(json.dumps(types))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
