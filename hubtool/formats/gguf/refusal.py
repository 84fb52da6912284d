"""The error for a model that hubtool does not write as GGUF."""

from hubtool.common.errors import InputError


class Unsupported(InputError):
    """A model cannot be written as GGUF. The argument is the reason, as a clause."""

    def __str__(self) -> str:
        return (
            f"hubtool does not write this model as GGUF: {self.args[0]}. Convert it without --format, give that folder "
            "to convert_hf_to_gguf.py from https://github.com/ggml-org/llama.cpp with --outtype f32, and check the "
            "result with `hubtool verify MODEL.gguf --source SOURCE`."
        )
