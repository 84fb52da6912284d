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


class _FullParams(ctypes.Structure):
    """The start of `whisper_full_params`, and room for the rest, which keeps its defaults."""

    _fields_ = (
        *((name, c_int) for name in ("strategy", "n_threads", "n_max_text_ctx", "offset_ms", "duration_ms")),
        *((name, c_bool) for name in ("translate", "no_context", "no_timestamps", "single_segment")),
        *(("printing", c_bool * 4), ("token_timestamps", c_bool), ("thresholds", c_float * 2), ("max_len", c_int)),
        *(("split_on_word", c_bool), ("max_tokens", c_int), ("debug_mode", c_bool), ("audio_ctx", c_int)),
        ("rest", c_void_p * 100),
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
    # Only this call can shorten the encoder's window, as `whisper-cli --audio-ctx` does. Its own tokens are not used.
    whisper.whisper_full_default_params.restype = _FullParams
    params = whisper.whisper_full_default_params(0)
    params.n_threads, params.audio_ctx, params.max_tokens = threads, request["positions"], 1
    params.single_segment = params.no_timestamps = True
    failed = whisper.whisper_full(context, params, sound.ctypes.data_as(c_void_p), len(sound))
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
