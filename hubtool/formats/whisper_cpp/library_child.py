"""In a process of its own, since a bad file aborts it: runs a model through whisper.cpp's C library."""

import ctypes
import json
import sys
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np


class _ContextParams(ctypes.Structure):
    """All zeros mean the CPU, and no flash attention, which would be ten times less exact."""

    _fields_ = (
        *(("use_gpu", c_bool), ("flash_attn", c_bool), ("gpu_device", c_int), ("dtw_token_timestamps", c_bool)),
        *(("dtw_preset", c_int), ("dtw_top", c_int), ("dtw_count", c_size_t), ("dtw_heads", c_void_p)),
        ("dtw_memory", c_size_t),
    )


def main(exchange: Path) -> None:
    request = json.loads((exchange / "request.json").read_text())
    whisper, threads = ctypes.CDLL(request["library"]), request["threads"]
    if hasattr(whisper, "ggml_backend_load_all_from_path"):  # some builds keep their backends beside the programs
        whisper.ggml_backend_load_all_from_path(request["programs"].encode())
    whisper.whisper_init_from_file_with_params.restype = c_void_p
    whisper.whisper_token_to_str.restype = c_char_p
    whisper.whisper_get_logits.restype = POINTER(c_float)
    context = c_void_p(whisper.whisper_init_from_file_with_params(request["model"].encode(), _ContextParams()))
    if not context:
        sys.exit(1)
    if not request["ids"]:
        return
    sound, vocab_size, logits = np.load(exchange / "sound.npy"), whisper.whisper_n_vocab(context), []
    failed = whisper.whisper_pcm_to_mel(context, sound.ctypes.data_as(c_void_p), len(sound), threads)
    failed |= whisper.whisper_encode(context, 0, threads)
    for place, token in enumerate(request["ids"]):  # it gives logits only for the last token of a call
        if failed | whisper.whisper_decode(context, ctypes.byref(c_int(token)), 1, place, threads):
            sys.exit(1)
        logits.append(np.ctypeslib.as_array(whisper.whisper_get_logits(context), (vocab_size,)).copy())
    np.save(exchange / "logits.npy", np.stack(logits))
    special = {name: getattr(whisper, f"whisper_token_{name}")(context) for name in request["special"]}
    tokens = [whisper.whisper_token_to_str(context, token).hex() for token in range(special["eot"])]
    (exchange / "facts.json").write_text(json.dumps([special, tokens]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
